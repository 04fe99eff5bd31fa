"""Reading primitives that wait for text."""

import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from strata_cli.chat.markup.layout import Found, Layout

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], None]

_WINDOW = 128  # characters that are brought into view at a time


def _windows(text: str) -> list[str]:
    return [text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW)]


class Scanner:
    """Keeps only a window of the text in `pending`, since each step takes time in proportion to its length."""

    def __init__(self) -> None:
        self.pending = ""  # in view, and not read yet
        self.has_ended = False  # no more will be fed
        self.was_cut = False  # something other than the model ended the reply, such as the token cap
        self.overruled = 0  # times that a grammar has refused the model's own choice of text
        self._backlog: deque[str] = deque()

    @property
    def closed(self) -> bool:
        """Whether `pending` is all that is left."""
        return self.has_ended and not self._backlog

    def feed(self, text: str) -> None:
        self._backlog.extend(_windows(text))

    def put_back(self, text: str) -> None:
        self._backlog.extendleft(reversed(_windows(text + self.pending)))
        self.pending = ""

    def discard(self) -> None:
        self.pending = ""
        self._backlog.clear()

    def _more(self) -> Step[None]:
        if not self._backlog:
            yield
        if self._backlog:
            self.pending += self._backlog.popleft()

    def take(self, count: int) -> str:
        text, self.pending = self.pending[:count], self.pending[count:]
        return text

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while not self.pending and not self.closed:
            yield from self._more()
        return self.pending[:1]

    def skip_spaces(self) -> Step[None]:
        while (yield from self.peek()).isspace():
            self.pending = self.pending.lstrip()

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Reads what a pattern such as [0-9]{0,4} matches."""
        while (match := characters.match(self.pending)) and match.end() == len(self.pending) and not self.closed:
            yield from self._more()
        return self.take(match.end() if match else 0)

    def sees(self, *layouts: Layout) -> Step[Found | None]:
        """The first of the layouts that comes next. It is not read."""
        for layout in layouts:
            while not self.closed and layout.is_begun(self.pending):
                yield from self._more()
            if found := layout.match(self.pending):
                return found
        return None

    def match(self, *layouts: Layout) -> Step[Found | None]:
        if found := (yield from self.sees(*layouts)):
            self.take(found.size)
        return found

    def ends_inside(self, layouts: Sequence[Layout]) -> bool:
        return self.closed and any(layout.is_begun(self.pending) for layout in layouts)

    def until(self, layouts: Sequence[Layout], sink: Sink) -> Step[Found | None]:
        """Passes text to `sink` up to the first of the layouts, and returns that one unread.

        Returns None at the end of the text. If the text ends inside a layout, that part stays in `pending`.
        """
        while (yield from self.peek()):
            chances = (layout.first_chance(self.pending) for layout in layouts)
            if size := min(chances, default=len(self.pending)):
                sink(self.take(size))
            elif (found := (yield from self.sees(*layouts))) or self.ends_inside(layouts):
                return found
            else:
                sink(self.take(1))
        return None
