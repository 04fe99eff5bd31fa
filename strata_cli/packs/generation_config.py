"""The sampling that a model's publisher recommends in generation_config.json."""

import json
from collections.abc import Mapping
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


def parse_sampling(data: bytes, reporter: Reporter) -> dict[str, float]:
    """Only the values that the file sets. The model runs without them, so a bad file is just reported."""
    try:
        return _sampling(json.loads(decode_text(data, "It")))
    except StrataError as error:
        reason = str(error)
    except (ValueError, AttributeError, OverflowError, RecursionError):
        reason = "It is not a JSON object of settings, or is over 1 MiB."
    reporter.notice(f"The sampling in {NAME} is not used. {reason}")
    return {}
