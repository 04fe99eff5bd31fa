"""Request fields that the APIs share. Other servers' names for them are taken on every API."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, model_validator

from strata_cli.base.json_values import Json
from strata_cli.engine.types.request import CacheScope, Request
from strata_cli.server.apis.field_types import Count, Item, Items, Lenient, spelled
from strata_cli.server.apis.sampling_fields import SamplingFields
from strata_cli.server.apis.shapes import Shape, shape_of
from strata_cli.server.apis.unsupported import refuse_unsupported

MAX_CHOICES = 16
MAX_SALT_LENGTH = 1024

_Cap = Annotated[int, Field(ge=-1, lt=2**63), AfterValidator(lambda cap: None if cap == -1 else cap)]


def _first(*values: Item | None) -> Item | None:
    return next((value for value in values if value is not None), None)


class Generation(SamplingFields):
    model: str = ""
    stream: bool = False
    max_tokens: _Cap | None = None
    max_completion_tokens: _Cap | None = None
    max_output_tokens: _Cap | None = None
    n_predict: int = -1
    min_tokens: Count = 0
    stop: str | Items[str] = Field(default_factory=list)
    stop_sequences: Items[str] = Field(default_factory=list)
    stop_token_ids: Items[int] = Field(default_factory=list)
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
    reasoning_budget_tokens: int = spelled(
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
            "min_tokens": self.min_tokens,
            "stops": self.stops,
            "stop_tokens": self.stop_token_ids,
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
