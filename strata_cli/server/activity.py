"""The slow things that a server is doing, for its log and for whoever asks."""

from collections.abc import Iterator
from contextlib import contextmanager

from strata_cli.base.progress import Reporter, TaskProgress, Update
from strata_cli.engine.types.events import Event, Progress, Score, Started
from strata_cli.server.log_output import log

LOG_SECONDS = 5.0


class LoadingReporter(Reporter):
    """Writes to the log, and passes tasks on to the terminal. It agrees to nothing, so nothing is downloaded."""

    def __init__(self, terminal: Reporter) -> None:
        self._terminal = terminal
        self.current: TaskProgress | None = None
        self._notices: list[str] = []

    def notice(self, text: str) -> None:
        log.warning("%s", text)
        self._notices.append(text)

    def take_notices(self) -> list[str]:
        """Those since the last call."""
        taken, self._notices = self._notices, []
        return taken

    def note(self, text: str) -> None:
        log.info("%s", text)

    @contextmanager
    def task(self, description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Update]:
        def update(done: float) -> None:
            task.update(done)
            show(done)
            if task.is_due(LOG_SECONDS):
                log.info("%s", task.describe())

        log.info("%s", description)
        task = self.current = TaskProgress(description, total, "bytes" if in_bytes else "")
        try:
            with self._terminal.task(description, total, in_bytes=in_bytes) as show:
                yield update
        finally:
            self.current = None


class Readings:
    """The prompts of one request that the engine is reading, by their index."""

    def __init__(self) -> None:
        self.tasks: dict[int, TaskProgress] = {}

    def note(self, index: int, events: list[Event]) -> None:
        for event in events:
            task = self.tasks.get(index)
            if isinstance(event, Started):
                self.tasks[index] = TaskProgress.reading(event.prompt_tokens, event.cached_tokens)
            elif isinstance(event, Progress) and event.done < event.total and task:
                task.update(event.done)
                if task.is_due(LOG_SECONDS):
                    log.info("%s", task.describe())
            elif not (isinstance(event, Score) and event.in_prompt):
                self.tasks.pop(index, None)
