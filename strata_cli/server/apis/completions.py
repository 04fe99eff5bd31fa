"""POST /v1/completions"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import StrictInt, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.types.events import Event, Score
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.choices import FINISH_REASONS, ChoiceFields, ChoicesWriter
from strata_cli.server.apis.field_types import Count, Items
from strata_cli.server.apis.fields import Generation, copies
from strata_cli.server.apis.raw_prompts import prompt_tokens, raw_request
from strata_cli.server.apis.replies import timings
from strata_cli.server.exchange import Writer

MAX_SEQUENCES = 512


class Body(Generation, ChoiceFields):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    suffix: str = ""
    echo: bool = False
    logprobs: Count | None = None
    n_probs: Count = 0
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _take_n_probs(self) -> Self:
        """It is llama-server's name for `logprobs`."""
        if self.logprobs is None and self.n_probs:
            self.logprobs = self.n_probs
        return self

    def prompts(self) -> Sequence[Any]:
        """Each is text or a list of ids."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else self.prompt


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # as OpenAI does it, so that two parts of characters are never the same key
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _Writer(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, body: Body, echoes: list[str]) -> None:
        super().__init__(model, body)
        self._echoes, self._scores = dict(enumerate(echoes)), body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def _logprobs(self, index: int, scores: list[Score]) -> Json:
        offsets, tops = [], []
        for score in scores:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in score.piece)  # characters that start in it
            top = {_spelling(other.piece): other.logprob for other in reversed(score.top)}
            tops.append(
                None
                if score.logprob is None
                else {**dict(reversed(top.items())), _spelling(score.piece): score.logprob}
            )
        return {
            "tokens": [_spelling(score.piece) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def choice(self, index: int, reply: CollectedReply) -> Json:
        logprobs = self._logprobs(index, reply.scores) if self._scores else None
        return {"text": self._echoes.pop(index, "") + reply.text, "logprobs": logprobs}

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        new = CollectedReply().add(events)
        choice = {"index": index, **self.choice(index, new)}
        if new.finish:
            yield self.chunk(
                [{**choice, "finish_reason": FINISH_REASONS[new.finish.reason]}], timings=timings([new.finish])
            )
        elif choice["text"] or new.scores:
            yield self.chunk([{**choice, "finish_reason": None}])


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    if len(body.prompts()) * body.n > MAX_SEQUENCES:
        raise RequestError(f"A request can ask for up to {MAX_SEQUENCES} completions. Split the batch.")
    if body.echo and body.suffix:
        raise RequestError("echo can't be used with a suffix. Leave one of them out.")
    engine, requests, echoes = model.engine, list[Request](), []
    for prompt in body.prompts():
        tokens = prompt_tokens(model, prompt, body.suffix, add_bos=body.add_special_tokens)
        request = replace(requests[0], prompt=tokens) if requests else raw_request(body, tokens, body.logprobs)
        request = replace(request, score_prompt=body.echo and body.logprobs is not None)
        engine.check(request)
        requests += copies(request, body.n)
        if body.echo:
            echoes += [prompt if isinstance(prompt, str) else engine.detokenize(prompt)] * body.n
    return requests, _Writer(body.model or model.name, body, echoes)
