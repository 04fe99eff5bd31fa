"""Rewrites a tool's schema for templates that spell it out in words of their own, and know only a few keywords."""

import json
from collections.abc import Iterator
from typing import Any

from strata_cli.base.json_values import Json
from strata_cli.grammar.schemas import alternatives, properties_of, types_of, values_of

_DEEPEST = 6
_MOST_PARTS = 1000  # references can make a small schema stand for a huge one


def hides_parameters(schema: Json) -> bool:
    """Whether a template would miss parameters, if it follows no references and reads only the root's properties."""
    return bool(schema.keys() & {"anyOf", "oneOf", "allOf"}) or '"$ref"' in json.dumps(schema)


def _description(flats: list[Json]) -> str:
    texts = [flat["description"] for flat in flats if isinstance(flat.get("description"), str)]
    defaults = [f"Default: {json.dumps(flat['default'], ensure_ascii=False)}" for flat in flats if "default" in flat]
    return " ".join(dict.fromkeys(texts + defaults))


def _plain(schema: Any, root: Json, depth: int, budget: Iterator[int]) -> Json:
    flats = alternatives(schema, root)
    flats = [flat for flat in flats if flat.get("type") != "null"] or flats
    types = sorted(types_of(schema, root) - {"null"}) or ["string"]
    plain: Json = {"type": types[0] if len(types) == 1 else types, "description": _description(flats)}
    if all(map(values_of, flats)):
        plain["enum"] = [value for flat in flats for value in values_of(flat) or ()]
    if depth == _DEEPEST or next(budget, None) is None:
        return plain
    if properties := properties_of(schema, root):
        lists = [flat.get("required") for flat in flats]
        plain["properties"] = {name: _plain(inner, root, depth + 1, budget) for name, inner in properties.items()}
        plain["required"] = [name for name in properties if all(isinstance(x, list) and name in x for x in lists)]
    if items := [flat["items"] for flat in flats if isinstance(flat.get("items"), dict)]:
        plain["items"] = _plain({"anyOf": items}, root, depth + 1, budget)
    return plain


def plain_schema(parameters: Json) -> Json:
    """Only types, descriptions, enums, properties and items, with references followed and unions merged."""
    return {"properties": {}} | _plain(parameters, parameters, 0, iter(range(_MOST_PARTS))) | {"type": "object"}
