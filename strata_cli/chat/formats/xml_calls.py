"""Qwen's XML calls. Values are raw, so only the tool's schema can tell 00501 the string from a number."""

import json
from typing import Any

from strata_cli.chat.conversation import Json
from strata_cli.chat.formats.base import FamilyParser
from strata_cli.chat.formats.json_calls import TOOL_NAME
from strata_cli.chat.formats.scanner import NOT_JSON, Step, parse_json

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # the template itself prints these in earlier calls
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_DEEPEST_REFERENCE = 4


def types_of(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """The JSON types that a schema allows; empty if it doesn't say."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return set()
    if isinstance(kinds := schema.get("type"), str | list):
        return {kinds} if isinstance(kinds, str) else set(map(str, kinds))
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return {_TYPE_NAMES.get(type(value), "null") for value in values}
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return types_of(target, root, depth + 1)
    branches: list[Any] = next(
        (schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)), []
    )
    return {kind for branch in branches[:16] for kind in types_of(branch, root, depth + 1)}


def properties_of(parameters: Json) -> Json:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _typed(raw: str, types: set[str]) -> str:
    """As JSON text."""
    value = _PYTHON_WORDS.get(raw.strip(), parse_json(raw))
    kind = _TYPE_NAMES.get(type(value), "null")
    allowed = kind in types or (kind == "integer" and "number" in types)
    if value is NOT_JSON or ("string" in types and (kind == "string" or not allowed)):
        value = raw
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # a number too large for a float
        return json.dumps(raw, ensure_ascii=False)


def _read_value(parser: FamilyParser, types: set[str]) -> Step[bool]:
    scanner = parser.scanner
    if types == {"string"}:
        parser.add_arguments('"')
        end = yield from scanner.until(
            _VALUE_ENDS,
            lambda text: parser.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1]),
            keep_cut_marker=False,
        )
        parser.add_arguments('"' if end else "")
    else:
        pieces: list[str] = []
        end = yield from scanner.until(_VALUE_ENDS, pieces.append)
        parser.add_arguments(_typed("".join(pieces), types) if end else "")
    return end is not None


def read_xml_call(parser: FamilyParser) -> Step[None]:
    scanner = parser.scanner
    if not (yield from scanner.match("<function=")):
        return
    name = yield from scanner.word()
    if not TOOL_NAME.fullmatch(name) or not (yield from scanner.match(">")):
        return
    parameters, separator = parser.expected.tools.get(name, {}), ""
    yield from scanner.spaces()
    tag = yield from scanner.match("<parameter=", "</function>")
    if tag:
        parser.start_call(name)
        parser.add_arguments("{")
    while tag == "<parameter=":
        key = yield from scanner.word()
        if not (yield from scanner.match(">")):
            return
        yield from scanner.match("\n")
        parser.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        if not (yield from _read_value(parser, types_of(properties_of(parameters).get(key), parameters))):
            return
        yield from scanner.spaces()
        tag, separator = (yield from scanner.match("<parameter=", "</function>")), ", "
    if tag:
        parser.add_arguments("}")
        parser.end_call()
