"""The status line, and the progress bar above it."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Protocol

from textual.widgets import Static

from strata_cli.base.progress import Reporter, TaskProgress, Update
from strata_cli.base.text import printable
from strata_cli.engine.types.events import CallArguments, Event, Finish, Progress, Reasoning, Started, Text
from strata_cli.sessions.endings import describe_ending


class StatusLine(Static):
    def __init__(self) -> None:
        super().__init__(markup=False)
        self.model = ""
        self.context = self.used = 0
        self.trimmed = 0  # messages that are no longer sent
        self.speed = 0.0
        self.finish: Finish | None = None
        self.replying = False
        self.task_shown: TaskProgress | None = None  # set from any thread
        self._text = ""

    def catch_up(self) -> None:
        parts = [f"{self.trimmed:,} trimmed"] if self.trimmed else []
        if self.speed:
            parts.append(f"{self.speed:.1f} tok/s")
        if self.context:
            parts.append(f"context {self.used:,}/{self.context:,}")
        if self.finish and self.finish.expert_hit_rate is not None:
            parts.append(f"hits {self.finish.expert_hit_rate:.0%}")
        if self.replying or self.finish:
            parts.append("Esc stops" if self.replying or not self.finish else describe_ending(self.finish.reason))
        task, usual = self.task_shown, " · ".join([*parts, self.model or "No model: /model picks one"])
        text = printable(task.describe(with_bar=True) if task else usual)
        if text != self._text:
            self._text = text
            self.update(text, layout=False)


class Listener(Protocol):
    def tell(self, text: str) -> None: ...
    def ask(self, question: str) -> "Future[bool]": ...


class AbandonedError(Exception):
    """The user has lost interest in this work."""


class ScreenReporter(Reporter):
    """For work on another thread, which it ends at the next update once `abandoned` is set."""

    def __init__(self, status: StatusLine, listener: Listener) -> None:
        self._status, self._listener = status, listener
        self.abandoned = False

    def check(self) -> None:
        """Raises AbandonedError if the work should end."""
        if self.abandoned:
            raise AbandonedError

    def notice(self, text: str) -> None:
        self.check()
        self._listener.tell(text)

    def confirm(self, question: str) -> bool:
        self.check()
        return self._listener.ask(question).result()

    @contextmanager
    def task(self, description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Update]:
        def update(done: float) -> None:
            self.check()
            task.update(done)

        self.check()
        task = self._status.task_shown = TaskProgress(description, total, "bytes" if in_bytes else "")
        try:
            yield update
        finally:
            if self._status.task_shown is task:
                self._status.task_shown = None


class Meter:
    """Keeps the status line up to date during one reply. Until the end, a piece of text counts as a token."""

    def __init__(self, status: StatusLine) -> None:
        self._status = status
        self._pieces, self._first_at = 0, 0.0
        status.finish = None

    def note(self, event: Event) -> None:
        status = self._status
        if isinstance(event, Started):
            status.used = event.prompt_tokens
            status.task_shown = TaskProgress.reading(event.prompt_tokens, event.cached_tokens)
        elif isinstance(event, Progress) and status.task_shown:
            status.task_shown.update(event.done)
        elif isinstance(event, Text | Reasoning | CallArguments):
            self._pieces, self._first_at = self._pieces + 1, self._first_at or time.monotonic()
            status.used, status.task_shown = status.used + 1, None
            if (seconds := time.monotonic() - self._first_at) > 0.5:
                status.speed = self._pieces / seconds
        elif isinstance(event, Finish):
            status.finish, status.speed = event, event.tokens_per_second or status.speed
            status.used = event.prompt_tokens + event.output_tokens or status.used
