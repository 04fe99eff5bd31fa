"""Grammars for the formats that have a notation of their own for objects and arrays."""

from abc import ABC, abstractmethod
from typing import Any

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.rules import (
    Rules,
    count_in,
    either,
    members_of,
    says_only,
    takes_any_members,
    typed_choices,
)
from strata_cli.grammar.schemas import alternatives, types_of

_DEEPEST = 4
_PLAIN_KEYWORDS = ("properties", "required", "additionalProperties", "items", "minItems", "maxItems")


class NestedValues(ABC):
    """Plain objects and arrays are held to the format's notation, and the rest to JSON, which its parser reads too."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self.rules, self.tool = rules, tool

    @abstractmethod
    def string(self, schema: Json) -> str: ...

    @abstractmethod
    def other(self, schema: Json) -> str: ...

    @abstractmethod
    def object(self, members: list[tuple[str, str, bool]]) -> str:
        """Each member is a key, its value's rule, and whether it is required."""

    @abstractmethod
    def array(self, item: str, least: int, most: int | None) -> str: ...

    @abstractmethod
    def any_object(self) -> str: ...

    @abstractmethod
    def any_value(self) -> str: ...

    def _choice(self, kind: str, schema: Json, depth: int) -> str:
        if kind == "string":
            return self.string(schema)
        if depth >= _DEEPEST or not says_only(schema, *_PLAIN_KEYWORDS):
            return self.other(schema)
        least, most = count_in(schema, "minItems") or 0, count_in(schema, "maxItems")
        if kind == "array" and isinstance(schema.get("items", {}), dict) and (most is None or 0 < most >= least):
            return self.array(self.value(schema.get("items"), depth + 1), least, most)
        if kind == "object" and not takes_any_members(schema):
            members = members_of(schema)
            return self.object([(key, self.value(inner, depth + 1), required) for key, inner, required in members])
        is_free = kind == "object" and (says_only(schema) or not self.tool.strict)
        return self.any_object() if is_free else self.other(schema)

    def arguments(self) -> str:
        branches = alternatives(self.tool.parameters, self.tool.parameters)
        return either(self._choice("object", flat | {"type": "object"}, 0) for flat in branches)

    def value(self, schema: Any, depth: int = 0) -> str:
        root = self.tool.parameters
        if not types_of(schema, root) and all(map(says_only, alternatives(schema, root))):
            return self.any_value()
        return self.rules.add(either(self._choice(*choice, depth) for choice in typed_choices(schema, root)))
