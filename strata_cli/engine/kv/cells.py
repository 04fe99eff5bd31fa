"""Counts the KV cache's cells. Slots that share a prefix share its cells, which count once."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class _Run(NamedTuple):
    """Cells that were written one after another. Slots that hold a run all hold its start."""

    number: int
    start: int
    end: int


class Cells:
    def __init__(self, slots: int) -> None:
        self._runs: list[list[_Run]] = [[] for _ in range(slots)]
        self._numbers = itertools.count()

    def _ends(self, slots: Iterable[int]) -> dict[int, _Run]:
        """By run number, the longest part of that run that any of these slots holds."""
        return {run.number: run for run in sorted(run for slot in slots for run in self._runs[slot])}

    def count(self, slots: Iterable[int] | None = None) -> int:
        runs = self._ends(range(len(self._runs)) if slots is None else slots)
        return sum(run.end - run.start for run in runs.values())

    def shared(self, slot: int, others: Iterable[int]) -> int:
        """How many of a slot's first cells some of the others hold."""
        held = self._ends(others)
        return max((min(run.end, held[run.number].end) for run in self._runs[slot] if run.number in held), default=0)

    def share(self, source: int, target: int) -> None:
        self._runs[target] = self._runs[source].copy()

    def resize(self, slot: int, length: int) -> None:
        runs = [run for run in self._runs[slot] if run.start < length]
        last = runs[-1] if runs else _Run(-1, 0, 0)
        if runs and (length <= last.end or self._is_longest(last)):
            runs[-1] = last._replace(end=length)
        elif length:
            runs.append(_Run(next(self._numbers), last.end, length))
        self._runs[slot] = runs

    def _is_longest(self, own: _Run) -> bool:
        return not any(run.number == own.number and run.end > own.end for runs in self._runs for run in runs)
