"""JSON that a model, a client or a person wrote: reading it, and how deep it may nest."""

import json
import math
import re
from typing import Any

from strata_cli.base.text import encodable_json

Json = dict[str, Any]
MAX_NESTING = 64
NOT_JSON: Any = object()

_STRING = r'(?P<string>"(?:[^"\\\n]|\\.)*+"?)'
_COMMENT_OR_ODD_SPACE = re.compile(_STRING + r"|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|[^\S \t\n]")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")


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


def as_strict_json(text: str) -> str:
    r"""Puts spaces in place of comments, trailing commas and odd spaces, so that an error's place stays right.

    A JSON5 library would take these too, but would read "C:\Users" as "C:Users".
    """

    def blanked(match: re.Match[str]) -> str:
        return match["string"] or re.sub(r"[^\n]", " ", match[0])

    return _TRAILING_COMMA.sub(blanked, _COMMENT_OR_ODD_SPACE.sub(blanked, text))
