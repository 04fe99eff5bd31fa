"""MiniMax M3: objects and arrays are elements inside elements, and every tag follows one special token."""

from typing import Any

from strata_cli.base.json_values import MAX_NESTING, Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.elements import typed
from strata_cli.chat.markup.format import Arguments, Calls, Format, OpenCall, Thoughts
from strata_cli.chat.markup.layout import KEY, Layout, escape, layout
from strata_cli.chat.markup.nested import NestedValues
from strata_cli.chat.markup.rules import ANYTHING, Rules, either, members_of, pattern, takes_any_members
from strata_cli.chat.markup.scanner import Sink, Step
from strata_cli.chat.markup.values import dump, inside_string
from strata_cli.grammar.schemas import alternatives, properties_of, types_of

_MARK = "]<]minimax[>["
_START, _END = layout(f"·{_MARK}<{{key}}>"), layout(f"{_MARK}</{{key}}>")
_NEXT_TAG = layout(f"·{_MARK}<")
_LOOSE_END = layout(f"·{_MARK}</{{key}}>")
_FINISH = f"{_MARK}</invoke>"
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}  # the first that is allowed


def _read_children(call: OpenCall, schema: Any, depth: int, *, is_array: bool) -> Step[bool]:
    """Reads an object's or array's elements, up to and including its own end tag."""
    root, separator = call.tool.parameters, ""
    properties = properties_of(schema, root)
    items = {"anyOf": [flat["items"] for flat in alternatives(schema, root) if "items" in flat]}
    call.emit("[" if is_array else "{")
    while (found := (yield from call.scanner.match(_START, _LOOSE_END))) and found.layout is _START:
        key = found.fields["key"]
        call.emit(separator if is_array else f"{separator}{dump(key)}: ")
        child = items if is_array else properties.get(key)
        if depth >= MAX_NESTING or not (yield from _read_element(call, key, child, depth)):
            return False
        separator = ", "
    call.emit("" if not found else "]" if is_array else "}")
    return found is not None


def _read_text(call: OpenCall, key: str, sink: Sink) -> Step[bool]:
    """Reads up to and including the end tag. An end tag with another name, or with no tag after it, is text."""
    while end := (yield from call.scanner.until([_END], sink)):
        tag = call.scanner.take(end.size)
        is_its_own = end.fields["key"] == key or call.is_enforced  # the grammar takes any name there
        if is_its_own and (yield from call.scanner.sees(_NEXT_TAG)):
            return True
        sink(tag)
    return False


def _read_element(call: OpenCall, key: str, schema: Any, depth: int) -> Step[bool]:
    types = types_of(schema, call.tool.parameters)
    streams, pieces = types == {"string"}, list[str]()
    if not streams and (child := (yield from call.scanner.sees(_START))):
        is_array = child.fields["key"] == "item" and ("array" in types or "object" not in types)
        return (yield from _read_children(call, schema, depth + 1, is_array=is_array))
    call.emit('"' if streams else "")
    if not (yield from _read_text(call, key, inside_string(call.emit) if streams else pieces.append)):
        return False
    empty = next((text for kind, text in _EMPTY.items() if kind in types), '""')
    call.emit('"' if streams else typed("".join(pieces), types) if pieces else empty)
    return True


def _write(value: Any) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else dump(value)
    children = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{_MARK}<{key}>{_write(child)}{_MARK}</{key}>" for key, child in children)


def _any_children(rules: Rules) -> str:
    """Defines `content` too, which is all that can follow a start tag."""
    text = rules.terminal(f"/{ANYTHING}/ & ~/{_START.loose()}{ANYTHING}/")
    leaf = f"{rules.text_until(_END.loose(), text)} {rules.more_text(_END.loose(), _NEXT_TAG.loose())}"
    end = pattern(_LOOSE_END.loose())
    rules.define("element", f"/{_START.loose()}/ content")
    rules.define("content", f"element+ {end} | {leaf}")
    return f"element* {end}"


class _Values(NestedValues):
    """Each rule includes its element's end tag."""

    end = escape(f"{_MARK}</") + r'[^<>"\n\x2F][^<>"\n]{0,255}>'

    def string(self, schema: Json) -> str:
        return self.rules.raw_string(schema, self.tool, self.end, _NEXT_TAG.loose())

    def other(self, schema: Json) -> str:
        return f"{self.rules.json(schema, self.tool)} /{self.end}/"

    def elements(self, members: list[tuple[str, str, bool]]) -> str:
        return " ".join(
            f"(/{_START.exact(key=key)}/ {value}){'' if required else '?'}"
            for key, value, required in members
            if KEY.fullmatch(key)
        )

    def object(self, members: list[tuple[str, str, bool]]) -> str:
        return f"{self.elements(members)} /{self.end}/"

    def array(self, item: str, least: int, most: int | None) -> str:
        return f"(/{_START.exact(key='item')}/ {item}){{{least},{'' if most is None else most}}} /{self.end}/"

    def any_object(self) -> str:
        return _any_children(self.rules)

    def any_value(self) -> str:
        _any_children(self.rules)
        return "content"


class _Arguments(Arguments):
    @property
    def raw_endings(self) -> list[Layout]:
        return [_END]

    def beginnings(self) -> tuple[str, ...]:
        return (f"·{_MARK}<",)

    def read(self, call: OpenCall) -> Step[bool]:
        return (yield from _read_children(call, call.tool.parameters, 1, is_array=False))

    def write(self, arguments: Json) -> str:
        return _write(arguments) + _FINISH

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        values = _Values(rules, tool)

        def branch(flat: Json) -> str:
            members = [(key, values.value(schema), required) for key, schema, required in members_of(flat)]
            return f"{values.elements(members)} /{escape(_FINISH)}/"

        branches = alternatives(tool.parameters, tool.parameters)
        return either(self.loose(rules, calls) if takes_any_members(flat) else branch(flat) for flat in branches)

    def loose(self, rules: Rules, calls: Calls) -> str:
        return _any_children(rules)


MINIMAX_3 = Format(
    name="MiniMax M3",
    calls=Calls(
        openers=(f"{_MARK}<tool_call>\n",),
        weak_openers=("",),
        heads=(_MARK + '<invoke name="{name}">',),
        arguments=_Arguments(),
        closer=f"\n{_MARK}</tool_call>",
        between="\n",
        listed=True,
    ),
    thoughts=Thoughts(
        openers=("<mm:think>",),
        closers=("</mm:think>",),
        on={"thinking_mode": "enabled"},
        off={"thinking_mode": "disabled"},
    ),
)
