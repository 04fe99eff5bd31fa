"""How the next token is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from strata_cli.base.errors import RequestError

# llama.cpp's defaults, for a model whose file recommends nothing.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}
_METADATA_NAMES = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
_BOUNDS = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A value of None stands for what the model's file recommends, or else llama.cpp's default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (low, high) in _BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise RequestError(f"{name} must be from {low} to {high}, not {value}.")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be numbers from -100 to 100.")


def recommended_sampling(metadata: Mapping[str, Any]) -> Sampling:
    values: dict[str, Any] = {}
    for name, default in _DEFAULTS.items():
        stored = metadata.get(f"general.sampling.{_METADATA_NAMES.get(name, name)}")
        low, high = _BOUNDS[name]
        values[name] = type(default)(stored) if isinstance(stored, int | float) and low <= stored <= high else default
    return Sampling(**values)


def with_defaults(sampling: Sampling, defaults: Sampling) -> Sampling:
    return replace(sampling, **{name: getattr(defaults, name) for name in _DEFAULTS if getattr(sampling, name) is None})
