"""Builds a grammar in llguidance's Lark dialect. It is of text: a special token counts as its spelling."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.layout import escape
from strata_cli.grammar.schema_rules import MAX_PROPERTIES, can_match, json_rule
from strata_cli.grammar.schemas import alternatives, types_of, values_of

ANYTHING = "(?s:.*)"
MAX_GRAMMAR_SIZE = 2**20

_LEAST_COST = 256  # of a rule, so that there can't be very many small ones
_LONGEST_CACHED = 8192
_LARGEST_COUNT = 2**20
_SHORTEST_DOCUMENT = 256  # characters
_HARMLESS = {"type", "description", "title", "default", "examples", "$schema", "$defs", "definitions"}


class GrammarTooLargeError(RequestError):
    pass


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def pattern(*expressions: str) -> str:
    """A lexeme that matches any of the regular expressions, or an empty string if they are all empty."""
    return f"/{'|'.join(expressions)}/" if any(expressions) else ""


def says_only(schema: Json, *keywords: str) -> bool:
    return schema.keys() <= {*_HARMLESS, *keywords}


def typed_choices(schema: Any, root: Json) -> list[tuple[str, Json]]:
    """The schema as a union whose members have one type each. One that allows anything counts as a string."""
    choices = []
    for flat in alternatives(schema, root):
        for kind in sorted(types_of(flat, root)) or ["string"]:
            choice = {keyword: value for keyword, value in flat.items() if keyword != "const"} | {"type": kind}
            if values := values_of(flat):
                allowed = {kind, "integer"} if kind == "number" else {kind}
                choice["enum"] = [value for value in values if types_of({"const": value}, root) <= allowed]
            if choice.get("enum") != []:
                choices.append((kind, choice))
    return choices or [("string", {})]


def members_of(flat: Json) -> list[tuple[str, Any, bool]]:
    """Each property's name and schema, and whether it is required."""
    properties, required = flat.get("properties"), flat.get("required")
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    declared = properties if isinstance(properties, dict) else {}
    schemas: Json = declared | {name: {} for name in names if name not in declared}
    needed = set(names)
    return [(name, schema, name in needed) for name, schema in schemas.items() if schema is not False]


def takes_any_members(flat: Json) -> bool:
    """Whether an object's schema leaves its members free, or names more than a grammar can track."""
    is_free = "properties" not in flat and flat.get("additionalProperties") is not False
    return is_free or len(members_of(flat)) > MAX_PROPERTIES


def separated(members: Sequence[tuple[str, bool]], separator: str) -> str:
    """A rule for members with `separator` between them. Each is a rule's name, and whether it is required."""
    first = next((index for index, (_, required) in enumerate(members) if required), None)
    if first is None:
        one = either(rule for rule, _ in members)
        return f"({one} ({separator} {one}){{0,{len(members)}}})?" if members else ""
    before = [f"({rule} {separator})?" for rule, _ in members[:first]]
    after = [f"({separator} {rule}){'' if required else '?'}" for rule, required in members[first + 1 :]]
    return " ".join([*before, members[first][0], *after])


def count_in(schema: Json, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and 0 <= value <= _LARGEST_COUNT else None


def is_free_text(schema: Json) -> bool:
    """Whether a string may be a document, which can hold any markup."""
    most = count_in(schema, "maxLength")
    return not values_of(schema) and "pattern" not in schema and (most is None or most >= _SHORTEST_DOCUMENT)


def _as_whole_match(expression: Any) -> str | None:
    """A schema's pattern may match anywhere, and a grammar's must match everything."""
    if not isinstance(expression, str):
        return None
    start, end = expression.startswith("^"), expression.endswith("$") and not expression.endswith("\\$")
    inner = expression[start : len(expression) - end].replace("\\/", "/").replace("/", "\\x2F").replace("\n", "\\n")
    whole = f"{'' if start else ANYTHING}(?:{inner}){'' if end else ANYTHING}"
    return whole if can_match(whole) else None


@lru_cache(maxsize=2048)
def _relaxed_rule(schema: str, root: str) -> str:
    """Checking a rule takes milliseconds, and an agent sends the same tools every turn."""
    return json_rule(json.loads(schema), "A tool's schema", strict=False, root=json.loads(root))


class Rules:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._size = 0

    def define(self, name: str, body: str) -> None:
        """For a rule that refers to itself, and so needs its name first."""
        if (line := f"{name}: {body}") not in self._lines:
            self._lines.append(line)

    def add(self, body: str, attributes: str = "", prefix: str = "rule") -> str:
        self._size += max(len(body), _LEAST_COST)
        if self._size > MAX_GRAMMAR_SIZE:
            raise GrammarTooLargeError(
                f"The schemas can't be enforced: they make a grammar of over {MAX_GRAMMAR_SIZE:,} characters. "
                "Send fewer or smaller ones, or turn strict off."
            )
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        return self.add(body, prefix="TEXT")

    def text_until(self, end: str, text: str = pattern(ANYTHING)) -> str:
        """Up to and including the first match of a regular expression."""
        return self.add(f"{text} /{end}/", "[lazy]")

    def more_text(self, end: str, sequel: str) -> str:
        """Lets a raw string go on after its `end`, unless `sequel` comes next. So it can hold its own end marker."""
        text = self.terminal(f"/{ANYTHING}{end}/ & ~/(?:{sequel}){ANYTHING}/")
        return f"{self.add(text, '[lazy]')}*"

    def json(self, schema: Any, tool: Tool) -> str:
        text = json.dumps(schema)
        root = json.dumps(tool.parameters) if '"$ref"' in text else "{}"
        if not tool.strict and len(text) + len(root) <= _LONGEST_CACHED:
            return self.add(_relaxed_rule(text, root))
        return self.add(json_rule(schema, f"The schema of {tool.name}", strict=tool.strict, root=tool.parameters))

    def raw_string(self, schema: Json, tool: Tool, end: str, sequel: str) -> str:
        """A string with no quotes or escapes, and its `end`. See `more_text` for `end` and `sequel`."""
        if values := values_of(schema):
            return self.add(f"/(?:{'|'.join(map(escape, values))}){end}/")
        least, most = count_in(schema, "minLength") or 0, count_in(schema, "maxLength")
        text = pattern(f"(?s:.){{{least},{'' if most is None else max(least, most)}}}" if least or most else ANYTHING)
        expression = _as_whole_match(schema.get("pattern"))
        lost = schema.keys() & {"format", "not", *(() if expression else ("pattern",))}
        if tool.strict and lost:
            raise RequestError(
                f"The schema of {tool.name} can't be enforced: this model writes strings raw, and this {min(lost)} "
                "can't be applied to those. Turn strict off, or drop the keyword."
            )
        if expression:
            return self.text_until(end, self.terminal(f"{text} & /{expression}/"))
        string = self.text_until(end, text)
        return f"{string} {self.more_text(end, sequel)}" if is_free_text(schema) else string

    def grammar(self, start: str) -> str:
        # Forcing would hold the model to one way of cutting the markup into tokens, in which no token is special.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
