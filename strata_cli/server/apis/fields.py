"""Request fields that the APIs share. Other servers' names for them are taken on every API."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.base.sampling import Sampling
from strata_cli.engine.types.request import CacheScope, Request
from strata_cli.server.apis.shapes import Shape, shape_of
from strata_cli.server.apis.unsupported import refuse_unsupported

MAX_CHOICES = 16
MAX_SALT_LENGTH = 1024
_REPEAT_WINDOW = 64

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or every wrong item would be described, at a kilobyte each
Count = Annotated[int, Field(ge=0, lt=2**63)]
_Bias = Annotated[float, Field(ge=-100, le=100), BeforeValidator(lambda bias: -100 if bias is False else bias)]


def _spelled(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def _first(*values: Item | None) -> Item | None:
    return next((value for value in values if value is not None), None)


class Lenient(BaseModel):
    """Ignores unknown fields, and takes null as a field left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Generation(Lenient):
    model: str = ""
    stream: bool = False
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    n_predict: int = -1
    stop: str | Items[str] = Field(default_factory=list)
    stop_sequences: Items[str] = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = _spelled("repeat_penalty", "repetition_penalty")
    repeat_last_n: int = _REPEAT_WINDOW
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None
    logit_bias: Items[tuple[int, _Bias]] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""
    _given: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, data: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        refuse_unsupported(data, cls.model_fields)
        body = read(data)
        body._given = data
        return body

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_pairs(cls, biases: Any) -> Any:
        """Which is how llama-server takes them too."""
        return list(biases.items()) if isinstance(biases, dict) else biases

    @property
    def cap(self) -> int | None:
        llama_servers = self.n_predict if self.n_predict >= 0 else None
        return _first(self.max_completion_tokens, self.max_tokens, self.max_output_tokens, llama_servers)

    @property
    def stops(self) -> list[str]:
        return [*([self.stop] if isinstance(self.stop, str) else self.stop), *self.stop_sequences]

    @property
    def cache_scope(self) -> CacheScope:
        return CacheScope(salt=self.cache_salt)

    def shape(self) -> Shape:
        return shape_of(self._given)

    def sampling(self) -> Sampling:
        if self.repeat_last_n not in (0, _REPEAT_WINDOW) and self.repeat_penalty not in (None, 1):
            raise RequestError(f"repeat_last_n can only be {_REPEAT_WINDOW}, or 0 for no repeat penalty.")
        return Sampling(
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),  # -1 is a common way to turn it off
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty if self.repeat_last_n else 1,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=None if self.seed == -1 else self.seed,
            logit_bias={token: -math.inf if bias == -100 else bias for token, bias in self.logit_bias},
        )


class Effort(Lenient):
    effort: str | None = None


class _Reasoning(Effort):
    enabled: bool | None = None
    max_tokens: Count = 0


class _Thinking(Lenient):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: Count = 0


class Conversing(Generation):
    reasoning_effort: str | None = None
    reasoning: _Reasoning = _Reasoning()
    output_config: Effort = Effort()
    thinking: _Thinking = _Thinking()
    enable_thinking: bool | None = None
    reasoning_budget_tokens: int = _spelled(
        "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget", default=0
    )
    chat_template_kwargs: Json = Field(default_factory=dict)

    def turn_options(self, later_effort: str | None = None) -> dict[str, Any]:
        """`later_effort` is one that the history switched to."""
        switch = {"enabled": True, "disabled": False}.get(self.thinking.type)
        thinks = _first(switch, self.enable_thinking, self.reasoning.enabled)
        arguments = ({"enable_thinking": True} if thinks else {}) | self.chat_template_kwargs
        effort = later_effort or self.reasoning_effort or self.reasoning.effort or self.output_config.effort
        at_once = thinks is False or arguments.get("enable_thinking") is False
        budget = self.thinking.budget_tokens or self.reasoning.max_tokens or self.reasoning_budget_tokens
        shape = self.shape()
        return {
            "effort": "none" if at_once else effort or arguments.get("reasoning_effort"),
            "thinking_budget": budget if budget > 0 else None,
            "template_arguments": arguments,
            "schema": shape.schema,
            "grammar": shape.grammar,
            "max_tokens": self.cap,
            "stops": self.stops,
            "sampling": self.sampling(),
            "ignore_eos": self.ignore_eos,
            "streamed": self.stream,
            "cache_scope": self.cache_scope,
        }


def copies(request: Request, count: int) -> list[Request]:
    """With a seed, each gets its own, or they would all be the same."""
    seed = request.sampling.seed
    seeds = (None if seed is None else seed + index for index in range(count))
    return [replace(request, sampling=replace(request.sampling, seed=each)) for each in seeds]
