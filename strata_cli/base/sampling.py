"""How the next token is chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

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
    "repeat_last_n": (-1, 2**31 - 1),
    "typical_p": (0, 1),
    "top_n_sigma": (0, 100),
    "min_keep": (0, 2**31 - 1),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dynatemp_range": (0, 100),
    "dynatemp_exponent": (0, 100),
    "mirostat": (0, 2),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 10),
    "adaptive_target": (0, 1),
    "adaptive_decay": (0, 1),
    "dry_multiplier": (0, 1000),
    "dry_base": (0, 100),
    "dry_allowed_length": (0, 2**31 - 1),
    "dry_penalty_last_n": (-1, 2**31 - 1),
}
MAX_DRY_BREAKERS, MAX_DRY_BREAKER_BYTES = 64, 40  # llama.cpp's limits


class Stage(StrEnum):
    """One of llama.cpp's samplers, by its name there. They are listed in its default order."""

    PENALTIES = "penalties"
    DRY = "dry"
    TOP_N_SIGMA = "top_n_sigma"
    TOP_K = "top_k"
    TYPICAL_P = "typ_p"
    TOP_P = "top_p"
    MIN_P = "min_p"
    XTC = "xtc"
    TEMPERATURE = "temperature"
    ADAPTIVE_P = "adaptive_p"
    INFILL = "infill"


DEFAULT_ORDER = tuple(stage for stage in Stage if stage is not Stage.INFILL)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The fields have llama-server's names. None stands for the model's default: see `default_sampling`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = 64  # -1 is the whole context
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    typical_p: float = 1
    top_n_sigma: float = 0
    min_keep: int = 0
    xtc_probability: float = 0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0
    dynatemp_exponent: float = 1
    mirostat: int = 0  # its version
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1
    adaptive_target: float = 0
    adaptive_decay: float = 0.9
    dry_multiplier: float = 0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is the whole context
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    samplers: tuple[Stage, ...] = DEFAULT_ORDER

    def __post_init__(self) -> None:
        for name, (low, high) in _BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise RequestError(f"{name} must be from {low} to {high}, not {value}.")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be numbers from -100 to 100.")
        breakers = self.dry_sequence_breakers if self.dry_multiplier else ()
        if len(breakers) > MAX_DRY_BREAKERS or any(len(text.encode()) > MAX_DRY_BREAKER_BYTES for text in breakers):
            raise RequestError(
                f"dry_sequence_breakers can hold {MAX_DRY_BREAKERS} strings, of up to {MAX_DRY_BREAKER_BYTES} bytes."
            )

    def within(self, context: int) -> Self:
        """With windows that are no longer than the context. llama.cpp allocates each at its full length."""

        def clamped(window: int) -> int:
            return context if window < 0 else min(window, context)

        return replace(
            self, repeat_last_n=clamped(self.repeat_last_n), dry_penalty_last_n=clamped(self.dry_penalty_last_n)
        )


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
