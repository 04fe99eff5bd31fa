"""Grammars, in llguidance's Lark dialect, that force an answer to fit a schema or to be a tool call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.chat.conversation import Json, Tool
from strata_cli.chat.families import CALL_CLOSE, CHANNEL, CONSTRAIN, MESSAGE, START, CallSyntax, Family
from strata_cli.chat.formats.xml_calls import properties_of, types_of

# Unbounded, it would let a model that has nothing to say fill its whole cap with blank space.
_JSON_SPACE = r"[ ]?|\n[ \t]{0,24}"
_VALUE_END = json.dumps("\n</parameter>\n")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: Json, what: str, *, strict: bool) -> str:
    from llguidance import LLMatcher

    # Only a strict tool must be refused for a keyword that can't be enforced; agents' tools are full of them.
    options = {"whitespace_flexible": False, "whitespace_pattern": _JSON_SPACE, "lenient": not strict}
    text = json.dumps({**schema, "x-guidance": options})
    problem = LLMatcher.validate_grammar(f"start: %json {text}")
    if problem:
        reason = problem.splitlines()[0].split("failed to compile JSON schema: ")[-1]
        raise RequestError(f"{what} can't be enforced: {reason}")
    return f"%json {text}"


class GrammarWriter:
    def __init__(self, family: Family, special_tokens: Mapping[str, int]) -> None:
        self._family, self._special_tokens = family, special_tokens
        self._rules: list[str] = []

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _tag(self, tag: str) -> str:
        return f"<[{self._special_tokens[tag]}]>" if tag in self._special_tokens else _quoted(tag)

    def _finish(self, start: str, *, after_thinking: bool) -> str:
        if self._family.syntax is CallSyntax.HARMONY:
            start = f'{self._tag(START)} "assistant" {self._tag(CHANNEL)} ({start})'
        elif after_thinking:
            start = f'"\\n\\n" ({start})'
        return "\n".join([f"start: {start}", *self._rules])

    def _answer(self, schema: Json | str) -> str:
        nested = f"%lark {{\n{schema}\n}}"
        rule = self._rule(
            nested if isinstance(schema, str) else _json_rule(schema, "The response's schema", strict=True)
        )
        return f'"final" {self._tag(MESSAGE)} {rule}' if self._family.syntax is CallSyntax.HARMONY else rule

    def _arguments(self, tool: Tool) -> str:
        schema = {"type": "object", **tool.parameters}
        return self._rule(_json_rule(schema, f"The schema of {tool.name}", strict=tool.strict))

    def _raw_value(self, tool: Tool, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if types_of(schema, tool.parameters) - {"null"} != {"string"}:
            shared: Json = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
            rule = _json_rule({**shared, **schema}, f"The schema of {tool.name}", strict=tool.strict)
            return f"{self._rule(rule)} {_VALUE_END}"
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return f"({' | '.join(_quoted(c if isinstance(c, str) else 'null') for c in choices)}) {_VALUE_END}"
        if tool.strict and (keywords := schema.keys() & {"pattern", "format", "$ref", "allOf", "oneOf"}):
            raise RequestError(
                f"The schema of {tool.name} can't be enforced: this model writes strings raw, and {min(keywords)} "
                "can't be applied to those. Turn strict off, or drop the keyword."
            )
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        return self._rule(f"/(.|\\n){{{least},{most}}}/ {_VALUE_END}", "[lazy]")

    def _xml_call(self, tool: Tool) -> str:
        self._arguments(tool)  # refuses a schema that is malformed as a whole
        self._rules.pop()
        parts = [_quoted(f"<function={tool.name}>\n")]
        for key, schema in properties_of(tool.parameters).items():
            optional = "" if key in tool.parameters.get("required", ()) else "?"
            tag = _quoted(f"<parameter={key}>\n")
            parts.append(f"({tag} {self._raw_value(tool, schema)}){optional}")
        return " ".join([*parts, '"</function>"'])

    def _call(self, tool: Tool) -> str:
        if self._family.syntax is CallSyntax.XML:
            return self._xml_call(tool)
        if self._family.syntax is CallSyntax.HARMONY:
            header = _quoted(f"commentary to=functions.{tool.name} ")
            return f'{header} {self._tag(CONSTRAIN)} "json" {self._tag(MESSAGE)} {self._arguments(tool)}'
        head = _quoted(f'{{"name": {_quoted(tool.name)}, "arguments": ')
        return f'{head} {self._arguments(tool)} "}}"'

    def _calls(self, tools: Sequence[Tool], *, several: bool) -> str:
        call = self._rule(" | ".join(f"({self._call(tool)})" for tool in tools))
        if self._family.syntax is CallSyntax.HARMONY:
            return call
        opener = self._tag(self._family.call_openers[0])
        if self._family.syntax is CallSyntax.JSON_LIST:
            more = f'(", " {call})*' if several else ""
            return f'{opener} "[" {call} {more} "]"'
        block = self._rule(f'{opener} "\\n" {call} "\\n" {self._tag(CALL_CLOSE)}')
        return f'{block} ("\\n" {block})*' if several else block

    def write(self, schema: Json | str | None, tools: Sequence[Tool], *, several: bool, after_thinking: bool) -> str:
        """Allows an answer that fits `schema`, or calls of `tools`."""
        choices = [self._answer(schema)] if schema is not None else []
        choices += [self._calls(tools, several=several)] if tools else []
        return self._finish(" | ".join(f"({choice})" for choice in choices), after_thinking=after_thinking)
