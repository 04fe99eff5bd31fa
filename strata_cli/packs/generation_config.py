"""The sampling and the end tokens that a model's publisher gives in generation_config.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.files import decode_text
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling

NAME = "generation_config.json"
MAX_BYTES = 2**20

_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


@dataclass(frozen=True)
class GenerationConfig:
    sampling: dict[str, float] = field(default_factory=dict)  # only the values that the file sets
    end_tokens: tuple[int, ...] = ()


def check_sampling(values: Mapping[str, Any]) -> None:
    """Raises RequestError for a value out of bounds, and TypeError for an unknown name."""
    Sampling(**values)


def _sampling(config: Mapping[str, Any]) -> dict[str, float]:
    values = {ours: config[theirs] for theirs, ours in _OUR_NAMES.items() if config.get(theirs) is not None}
    for name, value in values.items():
        if type(value) not in (int, float):
            raise StrataError(f"{name} is not a number.")
    if "top_k" in values:
        values["top_k"] = max(0, int(values["top_k"]))  # some write -1 for no limit
    if config.get("do_sample") is False:
        values["temperature"] = 0
    check_sampling(values)
    return values


def token_ids(value: object) -> tuple[int, ...]:
    """transformers takes one id, a list of them, or null."""
    values = value if isinstance(value, list) else [value]
    return tuple(number for number in values if type(number) is int and number >= 0)


def parse_generation_config(data: bytes, reporter: Reporter) -> GenerationConfig:
    """A bad file is only reported, since the model runs without it. If just its sampling is bad, end tokens stay."""
    end_tokens: tuple[int, ...] = ()
    try:
        config = json.loads(decode_text(data, "It"))
        end_tokens = token_ids(config.get("eos_token_id"))
        return GenerationConfig(_sampling(config), end_tokens)
    except StrataError as error:
        reason = str(error)
    except (ValueError, AttributeError, OverflowError, RecursionError):
        reason = "It is not a JSON object of settings, or is over 1 MiB."
    reporter.notice(f"The sampling in {NAME} is not used. {reason}")
    return GenerationConfig(end_tokens=end_tokens)


def read_generation_config(folder: Path, reporter: Reporter) -> GenerationConfig:
    if not (path := folder / NAME).is_file():
        return GenerationConfig()
    with path.open("rb") as file:
        return parse_generation_config(file.read(MAX_BYTES), reporter)
