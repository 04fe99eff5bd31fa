"""Gemma 4: like JSON, but keys are bare and sorted, and a string lies raw between two control tokens."""

from typing import Any

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.format import Calls, Format, OpenCall, Thoughts
from strata_cli.chat.markup.json_arguments import JsonArguments
from strata_cli.chat.markup.layout import Layout, escape, exactly
from strata_cli.chat.markup.nested import NestedValues
from strata_cli.chat.markup.rules import Rules, pattern, separated
from strata_cli.chat.markup.scanner import Step
from strata_cli.chat.markup.values import (
    AFTER_A_VALUE,
    RAW_QUOTE,
    dump,
    loose_members,
    loose_value,
    read_value,
    sign,
    write_key,
)


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{write_key(key)}:{_write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return RAW_QUOTE + value + RAW_QUOTE if isinstance(value, str) and RAW_QUOTE not in value else dump(value)


class _Values(NestedValues):
    def string(self, schema: Json) -> str:
        if not (self.tool.strict and schema.keys() & {"pattern", "format"}):
            return f"/{escape(RAW_QUOTE)}/ {self.rules.raw_string(schema, self.tool, escape(RAW_QUOTE), AFTER_A_VALUE)}"
        return self.rules.json(schema, self.tool)

    def other(self, schema: Json) -> str:
        return self.rules.json(schema, self.tool)

    def object(self, members: list[tuple[str, str, bool]]) -> str:
        rules = [
            (self.rules.add(f"{pattern(escape(write_key(key) + ':'))} {value}"), required)
            for key, value, required in sorted(members, key=lambda member: member[0].lower())
        ]
        return '"{" ' + separated(rules, '","') + ' "}"'

    def array(self, item: str, least: int, most: int | None) -> str:
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def any_object(self) -> str:
        return f'"{{" {loose_members(self.rules)} {sign("}")}'

    def any_value(self) -> str:
        return loose_value(self.rules)


class _Arguments(JsonArguments):
    @property
    def raw_endings(self) -> list[Layout]:
        return [exactly(RAW_QUOTE)]

    def read(self, call: OpenCall) -> Step[bool]:
        """If the model had to be steered after a string began, it may have meant that string to go on."""
        overruled: list[int] = []  # by the start of the first string

        def emit(text: str) -> None:
            if text == '"' and not overruled:
                overruled.append(call.scanner.overruled)
            call.emit(text)

        whole = yield from read_value(call.scanner, emit)
        return whole and (call.is_enforced or overruled in ([], [call.scanner.overruled]))

    def write(self, arguments: Json) -> str:
        return _write(arguments)

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        return _Values(rules, tool).arguments()


GEMMA = Format(
    name="Gemma 4",
    calls=Calls(openers=("<|tool_call>·",), heads=("call:{name}",), arguments=_Arguments(), tail="<tool_call|>"),
    thoughts=Thoughts(openers=("<|channel>thought\n",), closers=("\n<channel|>",), repeats=True),
    enders=("<|tool_response>",),
    signs=("<|tool_call>call:",),
)
