"""How long-running work reports to whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[float], None]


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
