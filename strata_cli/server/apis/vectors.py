"""POST /v1/embeddings and /v1/rerank, and their forms on llama-server's and Ollama's APIs"""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, StrictInt, model_validator
from pydantic_core import to_json

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.engine.encoder.client import MAX_INPUT_CHARACTERS, Encoded
from strata_cli.engine.encoder.messages import Input
from strata_cli.packs.roles import PackRole
from strata_cli.server.apis.field_types import Count, Items, Lenient, spelled
from strata_cli.server.apis.ollama import nanoseconds

MAX_INPUTS = 16_384
MAX_QUERY_CHARACTERS = 64 * 10**6  # with the query counted once for each document
_AS_THE_MODEL_TAKES = 2**31

# Other servers' fields that would change a vector or a score, each with the one value that Strata computes.
_FIXED_FIELDS = {
    "embd_normalize": 2,
    "normalize": True,
    "add_special_tokens": True,
    "truncation_side": "right",
    "truncation_direction": "right",
    "embed_dtype": "float32",
    "instruction": "",
}

_Inputs = str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]


def _joined(items: Iterable[object]) -> bytes:
    """A JSON list, written an item at a time. One call for it all would hold up every stream until it returned."""
    return b"[" + b",".join(map(to_json, items)) + b"]"


def _with_list(fields: Json, name: str, items: Iterable[object]) -> bytes:
    return to_json(fields)[:-1] + b"," + to_json(name) + b":" + _joined(items) + b"}"


def _usage(encoded: Encoded) -> Json:
    return {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}


class EncoderBody(Lenient):
    role: ClassVar[PackRole] = "embedding"

    model: str = ""
    truncate: bool = spelled("truncate", "truncation", default=False)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0  # vLLM's, where -1 is what the model takes

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_values(cls, data: Json) -> Json:
        for name, fixed in _FIXED_FIELDS.items():
            given = data.get(name)
            if (given.lower() if isinstance(given, str) else given) not in (None, fixed):
                raise RequestError(f"{name} can only be {to_json(fixed).decode()} here. Leave it out.")
        return data

    @property
    def cut_to(self) -> int | None:
        if self.truncate_prompt_tokens > 0:
            return self.truncate_prompt_tokens
        return _AS_THE_MODEL_TAKES if self.truncate or self.truncate_prompt_tokens else None

    @property
    def ranked_against(self) -> str | None:
        return None

    @abstractmethod
    def inputs(self) -> Sequence[Input]: ...

    def check_width(self, width: int) -> None:
        """Raises RequestError if the model's vectors are too short for the request."""

    @abstractmethod
    def answer(self, model: str, encoded: Encoded, seconds: float) -> bytes:
        """The reply's JSON."""


def _within_limit(inputs: Sequence[Input], field: str) -> Sequence[Input]:
    if len(inputs) > MAX_INPUTS:
        raise RequestError(f"{field} has more than the limit of {MAX_INPUTS:,} items. Split the batch.")
    return inputs


class _Embedding(EncoderBody):
    input: _Inputs
    dimensions: Count = 0  # all of them

    def _listed(self) -> Sequence[Input]:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return _within_limit([self.input] if is_one else self.input, "input")  # type: ignore[arg-type, list-item]

    def inputs(self) -> Sequence[Input]:
        inputs = self._listed()
        if not inputs or not all(inputs):
            raise RequestError("input, or an item of it, is empty. Send some text for each vector.")
        return inputs

    def check_width(self, width: int) -> None:
        if self.dimensions > width:
            raise RequestError(f"dimensions can be at most {width:,} for this model.")

    def vectors(self, encoded: Encoded) -> NDArray[np.float32]:
        """Of length 1, after any cut to `dimensions`."""
        rows = encoded.rows[:, : self.dimensions or None]
        return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30), "<f4")


class EmbeddingsBody(_Embedding):
    input: _Inputs = Field(validation_alias=AliasChoices("input", "content"))
    content: object = None  # llama-server's name for it, whose senders expect llama-server's reply
    encoding_format: Literal["float", "base64"] = "float"

    def _spelled(self, row: NDArray[np.float32]) -> object:
        return row.tolist() if self.encoding_format == "float" else base64.b64encode(row.tobytes()).decode()

    def answer(self, model: str, encoded: Encoded, seconds: float) -> bytes:
        vectors = enumerate(self.vectors(encoded))
        if self.content is not None:
            return _joined({"index": index, "embedding": [row.tolist()]} for index, row in vectors)
        data = ({"object": "embedding", "index": index, "embedding": self._spelled(row)} for index, row in vectors)
        return _with_list({"object": "list", "model": model, "usage": _usage(encoded)}, "data", data)


class OllamaEmbedBody(_Embedding):
    """With no input, it only loads the model."""

    input: _Inputs = ""
    truncate: bool = True

    def inputs(self) -> Sequence[Input]:
        return self._listed() if self.input else []

    def answer(self, model: str, encoded: Encoded, seconds: float) -> bytes:
        fields = {"model": model, "total_duration": nanoseconds(seconds), "prompt_eval_count": encoded.tokens}
        return _with_list(fields, "embeddings", (row.tolist() for row in self.vectors(encoded)))


class OllamaEmbeddingBody(OllamaEmbedBody):
    """The older route's, for one text."""

    input: str = Field("", validation_alias="prompt")

    def answer(self, model: str, encoded: Encoded, seconds: float) -> bytes:
        return to_json({"embedding": self.vectors(encoded).ravel().tolist()})


class _Document(Lenient):
    text: str


class RerankBody(EncoderBody):
    role = "reranking"

    query: Annotated[str, Field(min_length=1, max_length=MAX_INPUT_CHARACTERS)]
    documents: Items[str | _Document] = Field(validation_alias=AliasChoices("documents", "texts"))
    texts: object = None  # Text Embeddings Inference's name for them, whose senders expect its reply
    top_n: Count = spelled("top_n", "top_k", default=0)
    return_documents: bool = spelled("return_documents", "return_text", default=False)

    @property
    def ranked_against(self) -> str:
        return self.query

    def inputs(self) -> Sequence[Input]:
        if not self.documents:
            raise RequestError("documents is empty. Send at least one.")
        if len(self.query) * len(self.documents) > MAX_QUERY_CHARACTERS:
            raise RequestError(
                f"The query, counted once for each document, is past the limit of {MAX_QUERY_CHARACTERS:,} characters. "
                "Shorten it, or split the batch."
            )
        return _within_limit([each if isinstance(each, str) else each.text for each in self.documents], "documents")

    def answer(self, model: str, encoded: Encoded, seconds: float) -> bytes:
        scores, texts = encoded.rows[:, 0], self.inputs()
        best = np.argsort(-scores, kind="stable")[: self.top_n or None].tolist()

        def result(index: int) -> Json:
            text = {"text": texts[index]} if self.return_documents else {}
            if self.texts is not None:
                return {"index": index, "score": float(scores[index]), **text}
            return {"index": index, "relevance_score": float(scores[index]), **({"document": text} if text else {})}

        if self.texts is not None:
            return _joined(map(result, best))
        return _with_list({"object": "list", "model": model, "usage": _usage(encoded)}, "results", map(result, best))
