"""The fields that say how tokens are chosen. Every API takes all of llama-server's."""

import math
import re
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator
from pydantic_core import from_json

from strata_cli.base.sampling import DEFAULT_ORDER, Sampling, Stage
from strata_cli.server.apis.field_types import Items, Lenient, spelled

_Bias = Annotated[float, Field(ge=-100, le=100), BeforeValidator(lambda bias: -100 if bias is False else bias)]

_LETTERS = dict(zip("edskypmxtai", Stage, strict=True))
_STAGES = {stage.value: stage for stage in Stage} | {
    **dict.fromkeys(("typ", "typical", "typical_p"), Stage.TYPICAL_P),
    "nucleus": Stage.TOP_P,
    "temp": Stage.TEMPERATURE,
}
_OFF_BELOW_ZERO = ("top_k", "top_n_sigma", "adaptive_target", "min_keep", "dynatemp_range")


def _order(given: str | list[str]) -> tuple[Stage, ...]:
    """A name that llama.cpp doesn't have is passed over, as there: the field that would turn it on is refused."""
    if isinstance(given, str) and given not in _STAGES and set(given) <= _LETTERS.keys():
        return tuple(dict.fromkeys(_LETTERS[letter] for letter in given)) or DEFAULT_ORDER
    names = re.split("[;,]", given) if isinstance(given, str) else given
    plain = (name.strip().lower().replace("-", "_") for name in names)
    return tuple(dict.fromkeys(_STAGES[name] for name in plain if name in _STAGES)) or DEFAULT_ORDER


class SamplingFields(Lenient):
    """None leaves a value to `Sampling`, which has the defaults and the bounds."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = spelled("repeat_penalty", "repetition_penalty")
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Items[tuple[int, _Bias]] = Field(default_factory=list)
    typical_p: float | None = None
    top_n_sigma: float | None = None
    min_keep: int | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Items[str] | None = None
    samplers: str | Items[str] = ""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_pairs(cls, biases: Any) -> Any:
        """Which is how llama-server takes them too."""
        return list(biases.items()) if isinstance(biases, dict) else biases

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _from_text(cls, breakers: Any) -> Any:
        """SillyTavern sends some servers the list as JSON text."""
        return from_json(breakers or "[]") if isinstance(breakers, str) else breakers

    def sampling(self) -> Sampling:
        given = {each.name: value for each in fields(Sampling) if (value := getattr(self, each.name)) is not None}
        given |= {name: max(given[name], 0) for name in _OFF_BELOW_ZERO if name in given}
        if self.dry_sequence_breakers is not None:
            given["dry_sequence_breakers"] = tuple(self.dry_sequence_breakers)
        given["seed"] = None if self.seed == -1 else self.seed
        given["logit_bias"] = {token: -math.inf if bias == -100 else bias for token, bias in self.logit_bias}
        given["samplers"] = _order(self.samplers)
        return Sampling(**given)
