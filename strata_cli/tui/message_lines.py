"""Where each message's lines are. Only those near the screen are rendered, so a long chat is quick to resize."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from strata_cli.tui.look import Line, Look
from strata_cli.tui.messages import View

_GUESSED_HEIGHT = 6  # of a message that has never been rendered. Only the scrollbar shows a wrong guess.


class MessageLines:
    def __init__(self) -> None:
        self.views: list[View] = []
        self._rendered: dict[View, list[Line]] = {}
        self._heights: list[int] = []
        self._starts = [0]  # each view's first line, which is the gap above it, and then the end

    @property
    def height(self) -> int:
        return self._starts[-1]

    def replace_from(self, first: int, views: Sequence[View]) -> None:
        self.outdate(self.views[first:])
        self.views[first:] = views
        self._heights[first:] = [_GUESSED_HEIGHT] * len(views)
        self._starts = [0, *accumulate(self._heights)]

    def outdate(self, views: Iterable[View]) -> None:
        """They are rendered again when they are next near the screen."""
        for view in views:
            self._rendered.pop(view, None)

    def locate(self, y: int) -> tuple[int, int]:
        """The index of the view that has this line, and the line's place in it."""
        index = min(bisect_right(self._starts, y), len(self.views)) - 1
        return index, y - self._starts[index]

    def line(self, y: int) -> Line:
        if not 0 <= y < self.height:
            return []
        index, place = self.locate(y)
        lines = self._rendered.get(self.views[index])
        return lines[place] if lines else []

    def _render(self, indexes: range, wanted_lines: int, look: Look) -> None:
        for index in indexes:
            if wanted_lines <= 0:
                break
            view = self.views[index]
            if view not in self._rendered:
                self._rendered[view] = view.whole_lines(look)
                self._heights[index] = len(self._rendered[view])
            wanted_lines -= self._heights[index]

    def render_around(self, top: int | None, rows: int, look: Look) -> int:
        """Renders the screen that starts at `top`, or the last one, and a screen on either side.

        Returns where that screen now starts.
        """
        if not self.views:
            return 0
        if top is None:
            self._render(range(len(self.views) - 1, -1, -1), 2 * rows, look)
            self._starts = [0, *accumulate(self._heights)]
            return max(self.height - rows, 0)
        anchor, place = self.locate(top)
        self._render(range(anchor, len(self.views)), place + 2 * rows, look)
        self._render(range(anchor - 1, -1, -1), rows, look)
        self._starts = [0, *accumulate(self._heights)]
        return min(self._starts[anchor] + min(place, self._heights[anchor] - 1), max(self.height - rows, 0))
