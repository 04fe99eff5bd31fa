"""Turns a client's JSON schema into a grammar rule.

llguidance never sees the schema itself. It gets a copy that has only the keywords it enforces, and whose references
all lead to one table of definitions. So the depth and size that are measured here are the ones that it will meet.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.grammar.checks import MAX_PATTERN_LENGTH, is_too_deep, problem_of
from strata_cli.grammar.schemas import alternatives, declared_types, is_tagged_union, properties_of, target_of, types_of

MAX_SCHEMA_DEPTH = 128
MAX_SCHEMA_SIZE = 50_000  # subschemas and listed values
MAX_SCHEMA_CHARACTERS = 10**6
MAX_PROPERTIES = 400  # of one object: the parser has an item for each that may come next, and room for 2,000
MAX_MULTIPLE = 10_000  # without its decimal point: the lexer has a state for each remainder, and no bound on them
MAX_PATTERN_PROPERTIES = 16  # every pair is compared

# Unbounded, it would let a model that has nothing to say fill its whole cap with blank space.
_JSON_SPACE = r"[ ]?|\n[ \t]{0,24}"
_DEFINITIONS = "#/$defs/"
_NUMBER = (int, float)
_SHAPE: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required", "enum"), list),
    **dict.fromkeys(("additionalProperties", "additionalItems"), (dict, bool)),
    "$ref": str,
    "type": (str, list),
    "const": object,
    "properties": dict,
    "items": (dict, bool, list),
}
_DETAIL: dict[str, Any] = {
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    "pattern": str,
    "format": str,
    "patternProperties": dict,
}
_KEYWORDS = _SHAPE | _DETAIL
_HOLDS_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_HOLDS_NAMED_SCHEMAS = {"properties": MAX_PROPERTIES, "patternProperties": MAX_PATTERN_PROPERTIES}
_UNENFORCEABLE = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_VACUOUS = ({"uniqueItems": False}, {"propertyNames": {"type": "string"}})
_TOO_DEEP = f"with its references followed, it nests deeper than the limit of {MAX_SCHEMA_DEPTH} levels"
_TOO_LARGE = f"with its references followed, it has more than the limit of {MAX_SCHEMA_SIZE:,} parts"
_TOO_MANY_REMAINDERS = f"multipleOf, without its decimal point, is past the limit of {MAX_MULTIPLE:,}"


class _UnenforceableError(Exception):
    pass


@lru_cache(maxsize=1024)
def _compiles(pattern: str) -> bool:
    return not problem_of(f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}")


def can_match(pattern: Any) -> bool:
    """Whether llguidance takes a regular expression. It has no look-around and no back-references."""
    return isinstance(pattern, str) and len(pattern) <= MAX_PATTERN_LENGTH and _compiles(pattern)


def _remainders(step: float) -> int:
    """How many remainders the lexer must tell apart for a multipleOf."""
    digits = int(f"{abs(step):.12f}".rstrip("0").replace(".", "")) if abs(step) <= MAX_MULTIPLE else 0
    return digits or MAX_MULTIPLE + 1


class _Copier:
    """Leaves out what is not in `keywords`. Unless it is strict, it leaves out what can't be enforced too."""

    def __init__(self, root: Json, keywords: dict[str, Any], *, strict: bool) -> None:
        self._root, self._keywords, self._strict = root, keywords, strict
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self._parts_left = MAX_SCHEMA_SIZE

    def _name(self, target: Any) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._targets))
            self._targets.append(target)
        return self._names[id(target)]

    def _fault(self, keyword: str, value: Any) -> str:
        if keyword in _UNENFORCEABLE:
            return f"{keyword} isn't supported"
        if not isinstance(value, self._keywords[keyword]):
            return f"{keyword} has a value of the wrong type"
        if keyword == "$ref" and not isinstance(target_of(value, self._root), dict | bool):
            return f"$ref {value[:80]!r} names nothing in it"
        if keyword == "pattern" and not can_match(value):
            return f"the pattern {value[:80]!r} is malformed, too long, or looks ahead or back"
        if keyword == "multipleOf" and _remainders(value) > MAX_MULTIPLE:
            return _TOO_MANY_REMAINDERS
        if keyword == "type" and not declared_types({"type": value}):
            return "type names no JSON type"
        if keyword in _HOLDS_NAMED_SCHEMAS and len(value) > _HOLDS_NAMED_SCHEMAS[keyword]:
            return f"an object has more than the limit of {_HOLDS_NAMED_SCHEMAS[keyword]} {keyword}"
        if keyword == "patternProperties" and not all(map(can_match, value)):
            return "a key of patternProperties is malformed, too long, or looks ahead or back"
        return f"required names more than {MAX_PROPERTIES}" if keyword == "required" and value[MAX_PROPERTIES:] else ""

    def _kept(self, schema: Json) -> Iterator[tuple[str, Any]]:
        for keyword, value in schema.items():
            if keyword in self._keywords or (keyword in _UNENFORCEABLE and {keyword: value} not in _VACUOUS):
                fault = self._fault(keyword, value)
                if fault and self._strict:
                    raise _UnenforceableError(fault)
                if not fault:
                    yield keyword, value

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword == "$ref":
            return _DEFINITIONS + self._name(target_of(value, self._root))
        if keyword in _HOLDS_NAMED_SCHEMAS:
            return {name: self._copy(inner) for name, inner in value.items()}
        if keyword in _HOLDS_SCHEMAS:
            return [self._copy(inner) for inner in value] if isinstance(value, list) else self._copy(value)
        return value

    def _copy(self, schema: Any) -> Any:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _UnenforceableError(_TOO_LARGE)
        if not isinstance(schema, dict):
            return schema if self._strict or isinstance(schema, bool) else True
        copy = {keyword: self._value(keyword, value) for keyword, value in self._kept(schema)}
        if any(keyword in schema and keyword not in copy for keyword in _HOLDS_NAMED_SCHEMAS):
            copy.pop("additionalProperties", None)  # or it would shut out the properties that were left out
        # llguidance can't see through references that branches exclude each other.
        if (
            "oneOf" in copy
            and "anyOf" not in copy
            and (not self._strict or is_tagged_union(schema["oneOf"], self._root))
        ):
            copy["anyOf"] = copy.pop("oneOf")
        return copy

    def definitions(self, schema: Any) -> Json:
        """The schema's own copy is "0"."""
        self._name(schema)
        return {str(number): self._copy(target) for number, target in enumerate(self._targets)}  # it grows meanwhile


def _children(schema: Json) -> Iterator[Any]:
    for keyword in schema.keys() & _HOLDS_NAMED_SCHEMAS:
        yield from schema[keyword].values()
    for keyword in schema.keys() & _HOLDS_SCHEMAS:
        yield from schema[keyword] if isinstance(schema[keyword], list) else [schema[keyword]]


def _reference(schema: Json) -> str:
    return str(schema.get("$ref", "")).removeprefix(_DEFINITIONS)


def _check_depth(definitions: Json) -> None:
    heights, links = dict.fromkeys(definitions, 0), {name: set[str]() for name in definitions}
    for name, definition in definitions.items():
        level = [definition]
        while level := [schema for schema in level if isinstance(schema, dict)]:
            heights[name] += 1
            links[name].update(filter(None, map(_reference, level)))
            level = [child for schema in level for child in _children(schema)]
    if is_too_deep("0", heights, links, MAX_SCHEMA_DEPTH):
        raise _UnenforceableError(_TOO_DEEP)


def _intersects(schema: Json) -> bool:
    combines = not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "patternProperties"))
    return (combines and len(schema) > 1) or len(schema.get("allOf", ())) > 1


def _check_size(definitions: Json) -> None:
    """A definition counts once, except under an intersection, where llguidance copies it for each reference."""
    size, remainders = 0, 1
    pending = [(schema, False, frozenset([name])) for name, schema in definitions.items()]
    while pending:
        schema, copied, path = pending.pop()
        size += 1 + (len(schema.get("enum", ())) if isinstance(schema, dict) else 0)
        if size > MAX_SCHEMA_SIZE:
            raise _UnenforceableError(_TOO_LARGE)
        if not isinstance(schema, dict):
            continue
        copied = copied or _intersects(schema)
        pending += ((child, copied, path) for child in _children(schema))
        if copied and (name := _reference(schema)) and name not in path:
            pending.append((definitions[name], True, path | {name}))
        if copied and (remainders := math.lcm(remainders, _remainders(schema.get("multipleOf", 1)))) > MAX_MULTIPLE:
            raise _UnenforceableError(_TOO_MANY_REMAINDERS)


def _rule(schema: Any, root: Json, keywords: dict[str, Any], *, strict: bool) -> str:
    definitions = _Copier(root, keywords, strict=strict).definitions(schema)
    _check_depth(definitions)
    _check_size(definitions)
    options = {"whitespace_flexible": False, "whitespace_pattern": _JSON_SPACE, "lenient": not strict}
    rule = "%json " + json.dumps({"$ref": _DEFINITIONS + "0", "$defs": definitions, "x-guidance": options})
    if len(rule) > MAX_SCHEMA_CHARACTERS:
        raise _UnenforceableError(f"it is longer than the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
    if problem := problem_of(f"start: {rule}"):
        raise _UnenforceableError(problem)
    return rule


def _types_alone(schema: Any, root: Json) -> Json:
    return {"type": sorted(types)} if (types := types_of(schema, root)) else {}


def _outline(schema: Any, root: Json) -> Json:
    """Only the types of the value and of its properties, and which of those every branch requires."""
    properties = properties_of(schema, root)
    lists = [choice.get("required") for choice in alternatives(schema, root)]
    return _types_alone(schema, root) | {
        "properties": {name: _types_alone(inner, root) for name, inner in list(properties.items())[:MAX_PROPERTIES]},
        "required": [name for name in properties if all(isinstance(each, list) and name in each for each in lists)],
    }


def _relaxed_rule(schema: Any, root: Json) -> str:
    for keywords in (_KEYWORDS, _SHAPE):
        with suppress(_UnenforceableError):
            return _rule(schema, root, keywords, strict=False)
    with suppress(_UnenforceableError):
        return _rule(_outline(schema, root), root, _SHAPE, strict=False)
    return _rule(_types_alone(schema, root), root, _SHAPE, strict=False)


def json_rule(schema: Any, what: str, *, strict: bool, root: Json | None = None) -> str:
    """The body of a Lark rule for values that fit `schema`, whose references lead into `root` if that is given.

    A strict schema is enforced whole, or refused. Any other is never refused: as much is enforced as can be.
    """
    root = schema if root is None else root
    try:
        return _rule(schema, root, _KEYWORDS, strict=True) if strict else _relaxed_rule(schema, root)
    except _UnenforceableError as error:
        raise RequestError(f"{what} can't be enforced: {str(error).rstrip('.')}. Simplify it.") from None
