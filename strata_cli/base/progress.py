"""How long-running work reports to whoever is watching."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from strata_cli.base.text import format_size

Update = Callable[[float], None]

_BAR_WIDTH = 20
_STRETCH_SECONDS = 1  # the least that is timed, so that a short batch counts for no more than it took
_LEAST_STRETCHES = 4


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(max(1, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class _Slowdown:
    """How much longer each token of a prompt takes than the one before, since it attends to one more."""

    def __init__(self, now: float, position: float) -> None:
        self.seconds_per_position = 0.0
        self._began, self._start = now, position  # of the stretch that is being timed
        self._stretches: list[tuple[float, float]] = []  # each one's middle, and its seconds for a token

    def update(self, now: float, position: float) -> None:
        if now - self._began < _STRETCH_SECONDS or position <= self._start:
            return
        self._stretches.append(((self._start + position) / 2, (now - self._began) / (position - self._start)))
        self._began, self._start = now, position
        if len(self._stretches) < _LEAST_STRETCHES:
            return
        # A median of slopes, which a cold first batch or a pause for another request doesn't move.
        pairs = zip(self._stretches, self._stretches[len(self._stretches) // 2 :], strict=False)
        slopes = [(later_cost - cost) / (later - place) for (place, cost), (later, later_cost) in pairs]
        steepest = min(cost / place for place, cost in self._stretches)  # if attention were all of the work
        self.seconds_per_position = max(0, min(statistics.median_low(slopes), steepest))


class TaskProgress:
    """A task's progress, and a line that describes it. The rate is the average since the first update."""

    def __init__(self, description: str, total: float | None = None, unit: Literal["", "bytes", "tokens"] = "") -> None:
        self.description, self.total, self.unit = description, total, unit
        self.done = self.rate = 0.0
        self._first: tuple[float, float] | None = None  # a time, and how much was done by then
        self._slowdown: _Slowdown | None = None
        self._updated_at = self._reported_at = time.monotonic()

    @classmethod
    def reading(cls, total: int, cached: int) -> "TaskProgress":
        task = cls("Reading the prompt", total, "tokens")
        task.update(cached)
        task._slowdown = _Slowdown(task._updated_at, cached)
        return task

    def update(self, done: float) -> None:
        self.done, self._updated_at = done, time.monotonic()
        began, start = self._first = self._first or (self._updated_at, done)
        if self._updated_at - began > 0.5 and done > start:
            self.rate = (done - start) / (self._updated_at - began)
        if self._slowdown:
            self._slowdown.update(self._updated_at, done)

    def seconds_left(self) -> float:
        """It counts down between updates. Zero or less if it is not known."""
        if not (self.rate and self.total and self._first):
            return 0
        seconds_each = 1 / self.rate
        if self._slowdown:
            further_on = (self.total - self._first[1]) / 2  # from the middle of what is read to the middle of the rest
            seconds_each += self._slowdown.seconds_per_position * further_on
        return (self.total - self.done) * seconds_each - (time.monotonic() - self._updated_at)

    def is_due(self, seconds: float) -> bool:
        """True once in that many seconds: for a log, which can't redraw a line."""
        if due := self._updated_at - self._reported_at >= seconds:
            self._reported_at = self._updated_at
        return due

    @property
    def share(self) -> float:
        return min(1, self.done / self.total) if self.total else 0

    def describe(self, *, with_bar: bool = False) -> str:
        if not self.total:
            return f"{self.description}…"
        facts = [f"{self.done:,.0f}/{self.total:,.0f} tokens" if self.unit == "tokens" else f"{self.share:.0%}"]
        if self.rate and self.unit:
            facts.append(f"{self.rate:,.0f} tok/s" if self.unit == "tokens" else f"{format_size(self.rate)}/s")
        if (left := self.seconds_left()) > 0:
            facts.append(f"{format_duration(left)} left")
        width = _BAR_WIDTH // 2 if self.unit == "tokens" else _BAR_WIDTH  # so that it all fits in 80 columns
        bar = f" {'━' * int(self.share * width):·<{width}}" if with_bar else ":"
        return f"{self.description}{bar} {', '.join(facts)}"


class Reporter:
    """Reports nothing and agrees to nothing. Front ends override it."""

    def notice(self, text: str) -> None:
        """Something that the user should know."""

    def note(self, text: str) -> None:
        """A detail that the user can do without."""

    def confirm(self, question: str) -> bool:
        return False

    @contextmanager
    def task(self, description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Update]:
        """Yields a function that takes how much of `total` is done. It may be called from any thread."""
        yield lambda done: None
