"""Ends a completion of code at a line break, as editors ask: when its block ends, or when its time is up."""

import time

from strata_cli.engine.output.parser import Parser
from strata_cli.engine.types.events import Content, Text


class LineLimits(Parser):
    """`least_indent` is the spaces or tabs that each new line must start with. `seconds` count from the first token."""

    def __init__(self, least_indent: int, seconds: float | None) -> None:
        self._least_indent, self._seconds = least_indent, seconds
        self._began_at: float | None = None
        self._indent: int | None = None  # of a new line so far. None once the line has more than that.

    def _is_late(self) -> bool:
        return self._seconds is not None and time.monotonic() - (self._began_at or 0) > self._seconds

    def _kept(self, text: str) -> str:
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._least_indent:
                self.reached_limit = True
                return text[:index]
            self._indent = 0 if character == "\n" else None
            if character == "\n" and self._is_late():
                self.reached_limit = True
                return text[: index + 1]
        return text

    def feed(self, text: str) -> list[Content]:
        self._began_at = self._began_at or time.monotonic()
        kept = "" if self.reached_limit else self._kept(text)
        return [Text(kept)] if kept else []
