"""Arguments that are one JSON object, alone or as a member of an object that is the whole call."""

import json
from dataclasses import dataclass
from typing import Any

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.format import Arguments, Calls, OpenCall
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.markup.rules import Rules, either, pattern
from strata_cli.chat.markup.scanner import Scanner, Step
from strata_cli.chat.markup.values import SPACE, as_json, dump, loose_members, loose_value, read_value, sign

_KEYS = ("arguments", "parameters", "args")
_NAME_BEHIND = '·, "name"·: "{name}"'


class JsonArguments(Arguments):
    def beginnings(self) -> tuple[str, ...]:
        return ("·{",)

    def read(self, call: OpenCall) -> Step[bool]:
        return (yield from read_value(call.scanner, call.emit))

    def write(self, arguments: Json) -> str:
        return dump(arguments)

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        return rules.json({**tool.parameters, "type": "object"}, tool)

    def loose(self, rules: Rules, calls: Calls) -> str:
        return f"{sign('{')} {loose_members(rules)} {sign('}')}"


@dataclass(frozen=True)
class MemberArguments(JsonArguments):
    """What follows the name in {"name": …, "arguments": …}."""

    key: str

    def beginnings(self) -> tuple[str, ...]:
        return ("·,", "·}")

    def read(self, call: OpenCall) -> Step[bool]:
        scanner = call.scanner
        if not (yield from scanner.match(*(layout(f'·, "{key}"·:·') for key in _KEYS))):
            if not (yield from scanner.sees(layout("·}"))):
                return False
            call.emit("{}")
            return True
        if (yield from scanner.peek()) == "{":
            return (yield from super().read(call))
        pieces: list[str] = []
        if whole := (yield from read_value(scanner, pieces.append)):
            call.emit(_unwrapped("".join(pieces)))
        return whole

    def write(self, arguments: Json) -> str:
        return f', "{self.key}": {dump(arguments)}'

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        key = pattern(f', ?"{self.key}": ?')
        return f"{key} {super().exact(rules, tool, calls)}"

    def whole_call(self, rules: Rules, tool: Tool) -> str:
        members = {"name": {"const": tool.name}, self.key: {**tool.parameters, "type": "object"}}
        schema = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        return rules.json(schema, tool)

    def loose(self, rules: Rules, calls: Calls) -> str:
        key = pattern(*(layout(f'·, "{key}"·:').loose() for key in _KEYS))
        in_a_string = pattern(SPACE + r'"\{(?:[^"\\]|\\(?s:.))*"', f"{SPACE}null")
        return either([sign("}"), f"{key} {either([super().loose(rules, calls), in_a_string])}"])


def _unwrapped(text: str) -> str:
    """The arguments as an object. Models that learnt from OpenAI's API put the object in a string."""
    if text == "null":
        return "{}"
    inner = as_json(json.loads(text).strip() or "{}") if text.startswith('"') else None
    return inner if inner and inner.startswith("{") else f'{{"arguments": {text}}}'


def read_name_behind(scanner: Scanner) -> Step[str | None]:
    """Reads arguments and then a name, and puts the arguments back as if they had come second."""
    pieces: list[str] = []
    if (yield from read_value(scanner, pieces.append)) and (found := (yield from scanner.match(layout(_NAME_BEHIND)))):
        scanner.put_back(f', "arguments": {"".join(pieces)}')
        return found.fields["name"]
    return None


def name_behind_rule(rules: Rules, calls: Calls, names: list[str]) -> str:
    head, name = pattern(layout(calls.nameless_head).loose()), pattern(layout(_NAME_BEHIND).loose(names))
    return f"{head} {loose_value(rules)} {name}"


def object_calls(key: str = "arguments", head: str = '{·"name"·: "{name}"', **markup: Any) -> Calls:
    """Calls that are one JSON object each."""
    after_other_members = '{·«"id"·: "{id}"·, »«"type"·: "function"·, »"name"·: "{name}"'
    return Calls(
        heads=(head, after_other_members),
        nameless_head=f'{{·"{key}"·:',
        arguments=MemberArguments(key),
        tail="·}",
        continuations=(",·", ""),
        remnants=(', "{word}"·: "{id}"', "]", *markup.pop("remnants", ())),
        **markup,
    )
