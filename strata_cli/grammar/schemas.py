"""What a JSON schema says of a value, through its references and unions. Nothing here trusts it to be well formed."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from strata_cli.base.json_values import Json

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_STEPS = 4096
_MOST_DEPTH = 64


class _TooLargeError(Exception):
    pass


def _member(schema: Any, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty `kind` if it is missing or of another type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def _named(name: str, root: Json) -> Any:
    definitions = [*_member(root, "$defs", dict).values(), *_member(root, "definitions", dict).values()]
    for schema in (root, *definitions):
        if name in (_member(schema, "$id", str), "#" + _member(schema, "$anchor", str)):
            return schema
    return None


def target_of(reference: Any, root: Json) -> Any:
    """The part of `root` that a $ref names, or None. Nothing is ever fetched."""
    if not isinstance(reference, str):
        return None
    document, _, pointer = reference.partition("#")
    if pointer and not pointer.startswith("/"):
        return _named(f"#{pointer}", root)
    target = _named(document, root) if document else root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def values_of(schema: Json) -> list[Any] | None:
    """The values that a schema lists, if it allows only those."""
    return [schema["const"]] if "const" in schema else _member(schema, "enum", list) or None


def declared_types(schema: Json) -> set[str]:
    names = _member(schema, "type", list) or [schema.get("type")]
    return {name for name in names if isinstance(name, str) and name in JSON_TYPES}


def _common_types(first: set[str], second: set[str]) -> set[str]:
    numbers = all(types & {"integer", "number"} for types in (first, second))
    return first & second | ({"integer"} if numbers and "number" not in first & second else set())


def _both(first: Json, second: Json) -> Json | None:
    """One schema for values that fit two, or None if there are no such values."""
    merged = first | second
    if declared_types(first) and declared_types(second):
        types = sorted(_common_types(declared_types(first), declared_types(second)))
        merged["type"] = types[0] if len(types) == 1 else types
    if (ours := values_of(first)) and (theirs := values_of(second)):
        merged.pop("const", None)
        spellings = set(map(repr, theirs))
        merged["enum"] = [value for value in ours if repr(value) in spellings]
    if "properties" in merged:
        old, new = _member(first, "properties", dict), _member(second, "properties", dict)
        merged["properties"] = old | new | {name: {"allOf": [old[name], new[name]]} for name in old.keys() & new.keys()}
    if "required" in merged:
        names = [*_member(first, "required", list), *_member(second, "required", list)]
        merged["required"] = list(dict.fromkeys(name for name in names if isinstance(name, str)))
    for keyword, tighter in (("minLength", max), ("maxLength", min)):
        if isinstance(first.get(keyword), int) and isinstance(second.get(keyword), int):
            merged[keyword] = tighter(first[keyword], second[keyword])
    return None if [] in (merged.get("type"), merged.get("enum")) else merged


class _Expansion:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._steps_left = _MOST_STEPS

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooLargeError

    def expand(self, schema: Any, path: tuple[int, ...] = ()) -> list[Json]:
        self._spend(_MOST_STEPS if len(path) > _MOST_DEPTH else 1)
        if schema is False or id(schema) in path:  # a branch that refers back to its union adds no values
            return []
        if not isinstance(schema, dict):
            return [{}]
        path = (*path, id(schema))
        unions = [[part] for part in _member(schema, "allOf", list)]
        unions += [[target_of(schema["$ref"], self._root)]] if "$ref" in schema else []
        unions += filter(None, (_member(schema, keyword, list) for keyword in ("anyOf", "oneOf")))
        flat = [{keyword: value for keyword, value in schema.items() if keyword not in _COMBINERS}]
        for union in unions:
            choices = [choice for branch in union for choice in self.expand(branch, path)]
            self._spend(len(flat) * len(choices))
            flat = [both for one in flat for choice in choices if (both := _both(one, choice)) is not None]
        return flat


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The schema as a union of ones with no $ref, allOf, anyOf or oneOf at their top. It is never empty."""
    with suppress(_TooLargeError):
        if flat := _Expansion(root).expand(schema):
            return flat
    return [{key: value for key, value in schema.items() if key not in _COMBINERS} if isinstance(schema, dict) else {}]


def _own_types(schema: Json) -> set[str]:
    listed = {_TYPE_NAMES.get(type(value), "null") for value in values_of(schema) or ()}
    implied = {kind for keyword, kind in (("properties", "object"), ("items", "array")) if keyword in schema}
    return declared_types(schema) or listed or implied


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a schema allows; empty if it doesn't say."""
    types = [_own_types(choice) for choice in alternatives(schema, root)]
    return set().union(*types) if all(types) else set()


def properties_of(parameters: Json, root: Json | None = None) -> Json:
    """The schema of each property, over all the branches of an object's schema."""
    found: dict[str, dict[int, Any]] = {}
    for choice in alternatives(parameters, parameters if root is None else root):
        for name, schema in _member(choice, "properties", dict).items():
            found.setdefault(name, {})[id(schema)] = schema
    listed = {name: list(schemas.values()) for name, schemas in found.items()}
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in listed.items()}


def is_tagged_union(branches: list[Any], root: Json) -> bool:
    """Whether a required property tells the branches apart, so that a value can fit only one."""
    objects = [choice for branch in branches for choice in alternatives(branch, root)]

    def tells_apart(name: Any) -> bool:
        if not isinstance(name, str) or any(name not in _member(each, "required", list) for each in objects):
            return False
        tags = [tag for each in objects for tag in alternatives(_member(each, "properties", dict).get(name), root)]
        spellings = [repr(value) for tag in tags for value in values_of(tag) or ()]
        return all(map(values_of, tags)) and len(set(spellings)) == len(spellings)

    only_objects = bool(objects) and all(declared_types(each) == {"object"} for each in objects)
    return only_objects and any(map(tells_apart, _member(objects[0], "required", list)[:64]))
