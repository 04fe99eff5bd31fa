"""Reads JSON text that a model or a client wrote."""

import json
import math
from typing import Any

from strata_cli.base.text import encodable_json

NOT_JSON: Any = object()


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def parse_json(text: str | None) -> Any:
    try:
        return encodable_json(json.loads(text or "", parse_constant=_finite, parse_float=_finite, strict=False))
    except (ValueError, RecursionError):
        return NOT_JSON
