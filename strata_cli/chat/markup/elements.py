"""Arguments that are one element each. Values are raw, so only the schema can tell 00501 the string from a number."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.format import Arguments, Calls, OpenCall
from strata_cli.chat.markup.layout import KEY, Found, Layout, escape, exactly, layout
from strata_cli.chat.markup.rules import (
    ANYTHING,
    Rules,
    either,
    members_of,
    pattern,
    says_only,
    takes_any_members,
    typed_choices,
)
from strata_cli.chat.markup.scanner import Sink, Step
from strata_cli.chat.markup.values import as_json, dump, inside_string
from strata_cli.grammar.schemas import alternatives, properties_of, types_of

_KINDS = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def kind_of(json_text: str) -> str:
    return _KINDS.get(json_text[0]) or ("integer" if json_text.lstrip("-").isdigit() else "number")


def typed(raw: str, types: set[str]) -> str:
    """As JSON text."""
    if (value := as_json(raw)) is None:
        return dump(raw)
    kind = kind_of(value)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return dump(raw) if kind == "string" or ("string" in types and not allowed) else value


@dataclass(frozen=True, kw_only=True)
class Elements(Arguments):
    start: str  # of an element, with its {key} and perhaps its {type}
    end: str
    finishes: tuple[str, ...]  # of the whole call
    padding: str = ""  # on each side of a value
    type_words: Mapping[str, str] = field(default_factory=dict)  # by JSON type, where it isn't the type's name

    def beginnings(self) -> tuple[str, ...]:
        return (self.start.partition("{key}")[0], *self.finishes)

    def read(self, call: OpenCall) -> Step[bool]:
        unseen, separator = dict(properties_of(call.tool.parameters)), ""
        properties, marks = dict(unseen), [layout(mark) for mark in (self.start, *self.finishes)]
        call.emit("{")
        while (found := (yield from call.scanner.match(*marks))) and found.layout is marks[0]:
            key = found.fields["key"]
            unseen.pop(key, None)
            call.emit(f"{separator}{dump(key)}: ")
            types = self._narrowed(types_of(properties.get(key), call.tool.parameters), found)
            if not (yield from self._read_value(call, types, lambda key: key in unseen)):
                return False
            separator = ", "
        call.emit("}" if found else "")
        return found is not None

    def _narrowed(self, types: set[str], start: Found) -> set[str]:
        """The model's word on a value's type settles what the schema leaves open."""
        says_string = start.fields.get("type") == self.type_words.get("string", "string")
        return {"string"} if says_string and (not types or "string" in types) else types

    def _slips(self, calls: Calls) -> list[Layout]:
        """What shows that a value is over though its end tag is missing: the next element, or the next call."""
        leads = [calls.closer + "·" + calls.opener, *calls.onward_leads]
        return [layout(self.start), *(layout(self.finishes[0] + lead + calls.heads[0]) for lead in leads)]

    def _read_raw(self, call: OpenCall, sink: Sink, is_expected: Callable[[str], bool]) -> Step[bool]:
        scanner, ends = call.scanner, [exactly(self.padding + self.end), exactly(self.end)]
        slips = [] if call.tool.strict else self._slips(call.calls)
        yield from scanner.match(exactly(self.padding))
        while found := (yield from scanner.until([*ends, *slips], sink)):
            if found.layout in ends:
                scanner.take(found.size)
            if "key" not in found.fields or is_expected(found.fields["key"]):
                return True
            sink(scanner.take(1))
        return bool(slips and layout(self.finishes[0]).match(scanner.pending))

    def _read_value(self, call: OpenCall, types: set[str], is_expected: Callable[[str], bool]) -> Step[bool]:
        if types == {"string"}:  # these can be long, so they stream
            call.emit('"')
            whole = yield from self._read_raw(call, inside_string(call.emit), is_expected)
            call.emit('"' if whole else "")
            return whole
        pieces: list[str] = []
        if whole := (yield from self._read_raw(call, pieces.append, is_expected)):
            call.emit(typed("".join(pieces), types))
        return whole

    def write(self, arguments: Json) -> str:
        def element(key: str, value: object) -> str:
            kind = kind_of(dump(value))
            start = layout(self.start).write(key=key, type=self.type_words.get(kind, kind))
            return f"{start}{self.padding}{value if kind == 'string' else dump(value)}{self.padding}{self.end}"

        return "".join(element(*item) for item in arguments.items()) + layout(self.finishes[0]).write()

    def _exact_element(self, rules: Rules, tool: Tool, key: str, kind: str, schema: Json) -> str:
        start = pattern(layout(self.start).exact(key=key, type=self.type_words.get(kind, kind)) + escape(self.padding))
        end = (self.padding and f"(?:{escape(self.padding)})?") + escape(self.end)
        value = rules.raw_string(schema, tool, end) if kind == "string" else f"{rules.json(schema, tool)} /{end}/"
        return f"{start} {value}"

    def _choices(self, schema: object, tool: Tool) -> list[tuple[str, Json]]:
        """A raw string can spell any value, but not where the element says that it is a string."""
        is_free = "{type}" in self.start and all(map(says_only, alternatives(schema, tool.parameters)))
        others = ("object", "array", "number", "boolean") if is_free and not types_of(schema, tool.parameters) else ()
        return typed_choices(schema, tool.parameters) + [(kind, {"type": kind}) for kind in others]

    def _exact_branch(self, rules: Rules, tool: Tool, flat: Json) -> str:
        elements = [
            either(self._exact_element(rules, tool, key, *choice) for choice in self._choices(schema, tool))
            + ("" if required else "?")
            for key, schema, required in members_of(flat)
            if KEY.fullmatch(key)
        ]
        return " ".join([*elements, pattern(layout(self.finishes[0]).exact())])

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        return either(
            self.loose(rules, calls) if takes_any_members(flat) else self._exact_branch(rules, tool, flat)
            for flat in alternatives(tool.parameters, tool.parameters)
        )

    def loose(self, rules: Rules, calls: Calls) -> str:
        start = pattern(layout(self.start).loose())
        finish = pattern(*(layout(finish).loose() for finish in self.finishes))
        unclosed = pattern(ANYTHING + layout(f"{self.finishes[0].lstrip()}«{calls.closer}»·").loose())
        return f"({start} {rules.text_until(escape(self.end))})* ({finish} | {start} {unclosed})"
