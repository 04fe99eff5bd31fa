"""Arguments that are one element each. Values are raw, so only the schema can tell 00501 the string from a number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.element_readings import Keys, Tags, read_rest
from strata_cli.chat.markup.format import Arguments, Calls, OpenCall
from strata_cli.chat.markup.layout import KEY, LOOSE_GAP, Found, Layout, escape, exactly, layout
from strata_cli.chat.markup.rules import (
    ANYTHING,
    Rules,
    either,
    is_free_text,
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
    """A raw value as JSON text: parsed if it spells a value that `types` allows, and otherwise a string."""
    if (value := as_json(raw)) is None:
        return dump(raw)
    kind = kind_of(value)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return dump(raw) if kind == "string" or ("string" in types and not allowed) else value


def _required_keys(tool: Tool) -> set[str]:
    """Those that every branch of the schema requires."""
    branches = alternatives(tool.parameters, tool.parameters)
    return set.intersection(*({key for key, _, required in members_of(flat) if required} for flat in branches))


def _is_ended_by_any_end_tag(raw: str, schema: object, tool: Tool) -> bool:
    """Whether the schema's grammar takes an end tag after this text for the value's end, with its padding or not."""
    strings = [choice for kind, choice in typed_choices(schema, tool.parameters) if kind == "string"]
    return not any(map(is_free_text, strings)) if strings else as_json(raw) is not None


class _Value:
    """Passes a raw value on as JSON: a string as it comes, since it can be long, and any other once it is whole."""

    def __init__(self, emit: Sink, types: set[str]) -> None:
        self._emit, self._types, self._pieces = emit, types, list[str]()
        self._streams, self._emit_escaped = types == {"string"}, inside_string(emit)
        if self._streams:
            emit('"')

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        self._pieces.append(text)
        if self._streams:
            self._emit_escaped(text)

    def close(self) -> None:
        self._emit('"' if self._streams else typed(self.text, self._types))


@dataclass(frozen=True, kw_only=True)
class Elements(Arguments):
    start: str  # of an element, with its {key} and perhaps its {type}
    end: str
    finishes: tuple[str, ...]  # of the whole call
    padding: str = ""  # on each side of a value
    type_words: Mapping[str, str] = field(default_factory=dict)  # by JSON type, where it isn't the type's name

    def beginnings(self) -> tuple[str, ...]:
        return (self.start.partition("{key}")[0], *self.finishes)

    @cached_property
    def raw_endings(self) -> list[Layout]:
        return self._plain_ends[""]

    @cached_property
    def _sequels(self) -> list[Layout]:
        """What can follow a value."""
        return [layout(text) for text in (self.start, *self.finishes)]

    @cached_property
    def _plain_ends(self) -> dict[str, list[Layout]]:
        """An end tag that a sequel follows, keyed by the padding before the tag. The sequel is left unread."""
        sequels = [layout("¦" + text) for text in (self.start, *self.finishes)]
        return {pad: [exactly(pad + self.end).followed_by(each) for each in sequels] for pad in ("", self.padding)}

    def read(self, call: OpenCall) -> Step[bool]:
        properties, seen = properties_of(call.tool.parameters), set[str]()
        keys = Keys(seen, properties, _required_keys(call.tool))
        call.emit("{")
        while (start := (yield from self._read_sequel(call, keys))) and start.layout is self._sequels[0]:
            call.emit(f"{', ' if seen else ''}{dump(start.fields['key'])}: ")
            seen.add(start.fields["key"])
            value = _Value(call.emit, self._types(start, properties, call.tool))
            is_padded = bool((yield from call.scanner.match(exactly(self.padding))))
            schema = properties.get(start.fields["key"])
            if not (yield from self._read_plain_value(call, value, schema, is_padded=is_padded)):
                return (yield from self._read_doubtful_rest(call, value, keys, properties, is_padded=is_padded))
        call.emit("}" if start else "")
        return start is not None

    def _read_sequel(self, call: OpenCall, keys: Keys) -> Step[Found | None]:
        found = yield from call.scanner.match(*self._sequels)
        is_early_finish = found and found.layout is not self._sequels[0] and set(keys.required).difference(keys.seen)
        if is_early_finish and call.is_enforced:  # the grammar then makes the model write what is missing
            return (yield from call.scanner.match(*self._sequels)) or found
        return found

    def _types(self, start: Found, properties: Json, tool: Tool) -> set[str]:
        """The schema's types for a value, or just string if its start tag says so and the schema allows it."""
        types = types_of(properties.get(start.fields["key"]), tool.parameters)
        says_string = start.fields.get("type") == self.type_words.get("string", "string")
        return {"string"} if says_string and (not types or "string" in types) else types

    def _read_plain_value(self, call: OpenCall, value: _Value, schema: object, *, is_padded: bool) -> Step[bool]:
        """Stops at the first markup. Returns whether that is plainly the value's end."""
        scanner, ends = call.scanner, self._plain_ends[self.padding if is_padded else ""]
        if not (yield from scanner.match(*self._plain_ends[""])):  # an empty value may have one padding for both sides
            markup = [exactly(self.padding + self.end), exactly(self.end), *self._sequels[:2]]
            yield from scanner.until(markup, value.add)
            if call.is_enforced and _is_ended_by_any_end_tag(value.text, schema, call.tool):
                ends = [*self._plain_ends[self.padding], *self._plain_ends[""]]
            if not (yield from scanner.match(*ends)):
                return False
        value.close()
        return True

    def _tags(self, calls: Calls) -> Tags:
        after_finish = layout(f"·«{calls.closer}»·«{calls.between}»·")
        return Tags(self._sequels[0], self.end, self.padding, self._sequels[1:], after_finish, calls.every_opening)

    def _read_doubtful_rest(
        self, call: OpenCall, value: _Value, keys: Keys, properties: Json, *, is_padded: bool
    ) -> Step[bool]:
        """Holds the rest of the reply back, since only that shows where the value ends."""
        scanner, overruled, pieces = call.scanner, call.scanner.overruled, list[str]()
        turn_ends = [layout(f"{self.finishes[0]}·«{call.calls.closer}»·¦{ender}") for ender in call.enders]
        turn_end = yield from scanner.until(turn_ends, pieces.append)
        text = "".join(pieces) + scanner.take(turn_end.size if turn_end else len(scanner.pending))
        is_models_own = scanner.overruled == overruled and not scanner.was_cut
        tags = self._tags(call.calls)
        reading = read_rest(value.text, text, tags, keys, is_padded=is_padded) if is_models_own else None
        if reading is None:
            value.add("" if any(end.is_begun(text) for end in self._plain_ends[self.padding]) else text)
            return False
        value.add(reading.rest_of_value)
        value.close()
        for start, raw in reading.elements:
            call.emit(f", {dump(start.fields['key'])}: ")
            value = _Value(call.emit, self._types(start, properties, call.tool))
            value.add(raw)
            value.close()
        call.emit("}")
        scanner.put_back(text[reading.size :])
        return True

    def write(self, arguments: Json) -> str:
        def element(key: str, value: object) -> str:
            kind = kind_of(dump(value))
            start = layout(self.start).write(key=key, type=self.type_words.get(kind, kind))
            return f"{start}{self.padding}{value if kind == 'string' else dump(value)}{self.padding}{self.end}"

        return "".join(element(*item) for item in arguments.items()) + layout(self.finishes[0]).write()

    @property
    def _sequel_pattern(self) -> str:
        return "|".join(layout("·" + text.lstrip()).loose() for text in self.beginnings())

    def _exact_tag(self, text: str, **fields: str) -> str:
        """Allows any blank space before the tag. Otherwise a string before it would run on through both."""
        return LOOSE_GAP + layout(text.lstrip("\n·")).exact(**fields)

    def _exact_element(self, rules: Rules, tool: Tool, key: str, kind: str, schema: Json) -> str:
        start = self._exact_tag(self.start, key=key, type=self.type_words.get(kind, kind)) + escape(self.padding)
        end = (self.padding and f"(?:{escape(self.padding)})?") + escape(self.end)
        if kind == "string":
            return f"/{start}/ {rules.raw_string(schema, tool, end, self._sequel_pattern)}"
        return f"/{start}/ {rules.json(schema, tool)} /{end}/"

    def _choices(self, schema: object, tool: Tool) -> list[tuple[str, Json]]:
        """The types that a value may have. Where the start tag names the type, an untyped value needs them all."""
        is_free = "{type}" in self.start and all(map(says_only, alternatives(schema, tool.parameters)))
        others = ("object", "array", "number", "boolean") if is_free and not types_of(schema, tool.parameters) else ()
        return typed_choices(schema, tool.parameters) + [(kind, {"type": kind}) for kind in others]

    def _exact_branch(self, rules: Rules, tool: Tool, flat: Json) -> str:
        finish, elements, follows_free_text = pattern(self._exact_tag(self.finishes[0])), [], False
        for key, schema, required in members_of(flat):
            if not KEY.fullmatch(key):
                continue
            choices = self._choices(schema, tool)
            element = either(self._exact_element(rules, tool, key, *choice) for choice in choices)
            # After free text, the grammar can't refuse a finish that comes before a required element: until its last
            # character, it could be more text. So it is allowed, and the required element must still follow it.
            early_finish = f"{finish}? " if required and follows_free_text else ""
            elements.append(f"{early_finish}{element}{'' if required else '?'}")
            is_free = any(kind == "string" and is_free_text(choice) for kind, choice in choices)
            follows_free_text = is_free or (follows_free_text and not required)
        return " ".join([*elements, finish])

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        return either(
            self.loose(rules, calls) if takes_any_members(flat) else self._exact_branch(rules, tool, flat)
            for flat in alternatives(tool.parameters, tool.parameters)
        )

    def loose(self, rules: Rules, calls: Calls) -> str:
        start = pattern(layout(self.start).loose())
        finish = pattern(*(layout(finish).loose() for finish in self.finishes))
        unclosed = pattern(ANYTHING + layout(f"{self.finishes[0].lstrip()}«{calls.closer}»·").loose())
        value = f"{rules.text_until(escape(self.end))} {rules.more_text(escape(self.end), self._sequel_pattern)}"
        return f"({start} {value})* ({finish} | {start} {unclosed})"
