"""Request fields that the APIs share."""

import base64
import binascii
import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from strata_cli.base.sampling import Sampling
from strata_cli.chat.conversation import Json, Tool
from strata_cli.engine.types.events import Finish, Score
from strata_cli.engine.types.request import Request

MAX_CHOICES = 16
MAX_TOOLS = 1024

Count = Annotated[int, Field(ge=0)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Lenient(BaseModel):
    """Ignores unknown fields, and takes null as a field left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Generation(Lenient):
    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    ignore_eos: bool = False

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),  # -1 is a common way to turn it off
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=None if self.seed == -1 else self.seed,
            logit_bias={token: -math.inf if bias == -100 else bias for token, bias in self.logit_bias.items()},
        )


class Effort(Lenient):
    effort: str | None = None


class Conversing(Generation):
    reasoning_effort: str | None = None
    reasoning: Effort = Effort()
    output_config: Effort = Effort()
    reasoning_budget_tokens: int = 0
    chat_template_kwargs: Json = Field(default_factory=dict)

    def turn_options(self) -> dict[str, Any]:
        arguments = self.chat_template_kwargs
        effort = self.reasoning_effort or self.reasoning.effort or self.output_config.effort
        effort = effort or arguments.get("reasoning_effort")
        return {
            "effort": "none" if arguments.get("enable_thinking") is False else effort,
            "thinking_budget": self.reasoning_budget_tokens if self.reasoning_budget_tokens > 0 else None,
            "template_arguments": arguments,
            "sampling": self.sampling(),
            "ignore_eos": self.ignore_eos,
            "streamed": self.stream,
        }


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def make_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Tool:
    tool = Tool(name, description, strict=strict)
    return replace(tool, parameters=parameters) if parameters else tool


def picture_from_base64(data: str) -> Picture:
    try:
        return Picture(base64.b64decode("".join(data.split()) + "==", altchars=b"-_" if "-" in data else None))
    except (binascii.Error, ValueError):
        raise RequestError("A picture's data is not valid base64.") from None


def picture_from_url(url: str) -> Picture:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise RequestError("The server fetches no URLs. Send the picture inline, as base64 data.")
    return picture_from_base64(data)


def unsupported_part(kind: str) -> RequestError:
    return RequestError(f"Content of type {kind[:40]!r} isn't supported. Send text or pictures.")


def copies(request: Request, count: int) -> list[Request]:
    """With a seed, each gets its own, or they would all be the same."""
    seed = request.sampling.seed
    seeds = (None if seed is None else seed + index for index in range(count))
    return [replace(request, sampling=replace(request.sampling, seed=each)) for each in seeds]


def answer_logprobs(scores: Iterable[Score]) -> list[Json]:
    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return [
        {
            **entry(score.piece, score.logprob),
            "top_logprobs": [entry(other.piece, other.logprob) for other in score.top],
        }
        for score in scores
        if score.in_answer
    ]


def timings(finishes: Sequence[Finish]) -> Json:
    """As llama-server reports them, with the exact finish cause and the expert hit rate besides."""
    read = sum(finish.prompt_tokens - finish.cached_tokens for finish in finishes)
    reading, writing = (max(getattr(f, name) for f in finishes) for name in ("prompt_seconds", "output_seconds"))
    return {
        "cache_n": sum(finish.cached_tokens for finish in finishes),
        "prompt_n": read,
        "prompt_ms": reading * 1000,
        "prompt_per_second": read / reading if reading else 0,
        "predicted_n": sum(finish.output_tokens for finish in finishes),
        "predicted_ms": writing * 1000,
        "predicted_per_second": sum(finish.tokens_per_second for finish in finishes),
        "draft_n": sum(finish.drafted_tokens for finish in finishes),
        "draft_n_accepted": sum(finish.accepted_tokens for finish in finishes),
        "finish_cause": finishes[0].reason,
        "expert_hit_rate": finishes[0].expert_hit_rate,
    }
