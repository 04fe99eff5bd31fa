"""Grammars for the formats that have a notation of their own for objects and arrays."""

from abc import ABC, abstractmethod
from typing import Any

from strata_cli.chat.conversation import Json, Tool
from strata_cli.chat.markup.rules import Rules, either, members_of, says_only, typed_choices

_DEEPEST = 4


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
    def array(self, item: str) -> str: ...

    def _choice(self, kind: str, schema: Json, depth: int) -> str:
        if kind == "string":
            return self.string(schema)
        plain = depth < _DEEPEST and says_only(schema, "properties", "required", "additionalProperties", "items")
        if plain and kind == "object" and "properties" in schema:
            return self.object(
                [(key, self.value(inner, depth + 1), needed) for key, inner, needed in members_of(schema)]
            )
        if plain and kind == "array" and isinstance(schema.get("items"), dict):
            return self.array(self.value(schema["items"], depth + 1))
        return self.other(schema)

    def value(self, schema: Any, depth: int = 0) -> str:
        return self.rules.add(
            either(self._choice(*each, depth) for each in typed_choices(schema, self.tool.parameters))
        )
