"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_match: bool = True) -> str:
        """Returns the text that is now known to come before any stop. A stop counts only if it ends in this text."""
        held, text = len(self._held), self._held + text
        # The match that completes first wins. Of two that end together, the longer starts earlier.
        matches = [
            (start + len(stop), start)
            for stop in (self._stops if may_match else ())
            if (start := text.find(stop, max(0, held - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        cut = next((start for start in starts if self._begins_a_stop(text[start:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
