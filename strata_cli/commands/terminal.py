"""Progress and notices, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.live import Live
from rich.text import Text

from strata_cli.base.progress import Reporter, TaskProgress, Update
from strata_cli.base.text import printable

_LINE_SECONDS = 5


def plain_console(*, stderr: bool = False) -> Console:
    """Reads no markup into what it prints: names of files and models are not Strata's to trust."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def has_terminal() -> bool:
    """Whether a full-screen app can run."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


class TerminalReporter(Reporter):
    def __init__(self, *, bars_only: bool = False) -> None:
        """With `bars_only`, a task shows only on a terminal: something else writes it to a log."""
        self.console = plain_console(stderr=True)
        self._bars_only = bars_only

    def notice(self, text: str) -> None:
        self.console.print(printable(text), style="yellow", soft_wrap=True)

    def note(self, text: str) -> None:
        self.console.print(printable(text), style="dim", soft_wrap=True)

    def confirm(self, question: str) -> bool:
        if not (sys.stdin and sys.stdin.isatty()):
            return False
        self.console.print(f"{printable(question)} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    @contextmanager
    def task(self, description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Update]:
        if not self.console.is_terminal:
            if not self._bars_only:
                self.note(f"{description}...")
            yield lambda done: None
            return
        columns: list[progress.ProgressColumn] = [
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
        ]
        columns += (
            [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else [progress.TaskProgressColumn()]
        )
        columns.append(progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn())
        with progress.Progress(
            *columns, console=self.console, transient=True, redirect_stdout=False, refresh_per_second=2
        ) as bar:
            task = bar.add_task(printable(description), total=total)
            yield lambda done: bar.update(task, completed=done)

    @contextmanager
    def showing(self, task: TaskProgress) -> Iterator[Update]:
        """In the task's own words: one line that is redrawn, or off a terminal, a new one now and then."""

        def update(done: float) -> None:
            task.update(done)
            if not self.console.is_terminal and task.is_due(_LINE_SECONDS):
                self.note(task.describe())

        if not self.console.is_terminal:
            yield update
            return
        with Live(
            get_renderable=lambda: Text(printable(task.describe(with_bar=True))),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        ):
            yield update
