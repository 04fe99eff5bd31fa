"""Calls written as JSON: one object, or a list of them."""

import json
import re
from typing import Any

from strata_cli.chat.formats.base import FamilyParser
from strata_cli.chat.formats.scanner import Step, parse_json

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(TOOL_NAME.fullmatch(value))


def read_arguments(parser: FamilyParser, name: str) -> Step[bool]:
    """Streams an object as a call's arguments. Returns whether the call is whole."""
    parser.start_call(name)
    whole = isinstance(parse_json((yield from parser.scanner.json_value(parser.add_arguments))), dict)
    if whole:
        parser.end_call()
    return whole


def _read_object(parser: FamilyParser) -> Step[bool]:
    scanner, streamed = parser.scanner, False
    members: dict[str, Any] = {}
    separator = yield from scanner.match("{")
    while separator in ("{", ","):
        yield from scanner.spaces()
        key = parse_json((yield from scanner.json_value()))
        yield from scanner.spaces()
        if not isinstance(key, str) or not (yield from scanner.match(":")):
            return False
        yield from scanner.spaces()
        key = "arguments" if key == "parameters" else key
        if key == "arguments" and not streamed and _is_name(members.get("name")) and (yield from scanner.peek()) == "{":
            streamed = yield from read_arguments(parser, members["name"])
            if not streamed or parser.turn_over:
                return streamed
        else:
            members[key] = parse_json((yield from scanner.json_value()))
        yield from scanner.spaces()
        separator = yield from scanner.match(",", "}")
    if streamed or separator != "}":
        return streamed
    # The name came last, or the arguments are missing or are JSON inside a string.
    arguments = members.get("arguments", {})
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    if not _is_name(members.get("name")) or not isinstance(arguments, dict):
        return False
    parser.start_call(members["name"])
    parser.add_arguments(json.dumps(arguments, ensure_ascii=False))
    parser.end_call()
    return True


def read_json_calls(parser: FamilyParser) -> Step[None]:
    scanner = parser.scanner
    in_list = yield from scanner.match("[")
    yield from scanner.spaces()
    while (yield from _read_object(parser)) and in_list and not parser.turn_over:
        yield from scanner.spaces()
        if (yield from scanner.match(",", "]")) != ",":
            return
        yield from scanner.spaces()
