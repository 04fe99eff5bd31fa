"""How the next token is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.options import EngineOptions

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
    """A value of None stands for the model's default: see `default_sampling`."""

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


def _usable(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are numbers within their bounds. Rounded, since a GGUF holds 0.95 as a 32-bit float."""
    return {
        name: round(type(_DEFAULTS[name])(value), 6)
        for name, (low, high) in _BOUNDS.items()
        if name in _DEFAULTS and isinstance(value := values.get(name), int | float) and low <= value <= high
    }


def sampling_sources(
    options: EngineOptions, metadata: Mapping[str, Any], published: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """By source, the values that no stronger source sets. `published` is the model's generation_config.json."""
    stored = {name: metadata.get(f"general.sampling.{_METADATA_NAMES.get(name, name)}") for name in _DEFAULTS}
    strongest_first = {
        "your settings": vars(options),
        "the GGUF": stored,
        "generation_config.json": published,
        "llama.cpp's defaults": _DEFAULTS,
    }
    sources: dict[str, dict[str, Any]] = {}
    for source, offered in strongest_first.items():
        settled = {name for values in sources.values() for name in values}
        if values := {name: value for name, value in _usable(offered).items() if name not in settled}:
            sources[source] = values
    return sources


def default_sampling(options: EngineOptions, metadata: Mapping[str, Any], published: Mapping[str, Any]) -> Sampling:
    """For what a request leaves out: the user's settings, else the publisher's advice, else llama.cpp's defaults."""
    sources = sampling_sources(options, metadata, published).values()
    return Sampling(**{name: value for values in sources for name, value in values.items()})


def chosen_sampling(options: EngineOptions) -> Sampling:
    """Only what a flag or a variable set."""
    return Sampling(**_usable({name: getattr(options, name) for name in options.given}))


def with_defaults(sampling: Sampling, defaults: Sampling) -> Sampling:
    return replace(sampling, **{name: getattr(defaults, name) for name in _DEFAULTS if getattr(sampling, name) is None})
