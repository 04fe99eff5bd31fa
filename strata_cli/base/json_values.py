"""JSON that a model or a client wrote: reading it, and how deep it may nest."""

import json
import math
from typing import Any

from strata_cli.base.text import encodable_json

Json = dict[str, Any]
MAX_NESTING = 64
NOT_JSON: Any = object()


def nesting(value: Any) -> int:
    """How deep a JSON value's objects and arrays go."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def parse_json(text: str | None) -> Any:
    try:
        return encodable_json(json.loads(text or "", parse_constant=_finite, parse_float=_finite, strict=False))
    except (ValueError, RecursionError):
        return NOT_JSON
