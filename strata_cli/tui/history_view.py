"""The conversation on screen.

It is one widget over a list of lines. With a widget for each message, Textual would lay them all out again for every
new line of a reply, and take a good part of a core from the model.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import zip_longest

from rich.segment import Segment
from textual import events
from textual.cache import LRUCache
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from strata_cli.sessions.saved_chat import Entry
from strata_cli.tui.look import Line, Look
from strata_cli.tui.messages import Note, ReplyView, UserView, View

_KEPT_STRIPS = 256  # more than a screen has rows


class HistoryView(ScrollView, can_focus=False):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.views: list[View] = []
        self._starts: list[int] = []  # each view's first line, which is the gap above it
        self._lines: list[Line] = []
        self._finished = LRUCache[int, Strip](_KEPT_STRIPS)
        self._look: Look | None = None
        self._follows = True  # keeps the last line in sight

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.on_resize())

    def on_resize(self) -> None:
        look = Look.of(self.app, self.scrollable_content_region.width - 4)
        first = 0 if look != self._look else len(self.views)
        self._look = look
        self._replace_from(first, self.views[first:])

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._follows = new_value >= self.max_scroll_y

    def on_click(self, event: events.Click) -> None:
        """The first line of a reply is the title of its thinking."""
        place = event.get_content_offset(self)
        if place and (gap := self.scroll_offset.y + place.y - 1) in self._starts:
            self.toggle_thinking(self.views[self._starts.index(gap)])

    def toggle_thinking(self, view: View | None) -> None:
        if isinstance(view, ReplyView):
            view.toggle_thinking()
            self._follows &= view is self.last_reply()
            self.redraw(view)

    def note(self, text: str, *, problem: bool = False) -> None:
        self._follows = True
        self._replace_from(len(self.views), [Note(text, problem=problem)])

    def clear(self) -> None:
        self._replace_from(0, [])

    def show(self, entries: Sequence[Entry]) -> None:
        """Keeps the views that already show the first of these, and drops all that comes after them."""
        kept_views = kept_entries = 0
        for view in self.views:
            if kept_entries == len(entries) or view.entry not in (None, entries[kept_entries]):
                break
            kept_views, kept_entries = kept_views + 1, kept_entries + bool(view.entry)
        added = [UserView(entry) if entry.role == "user" else ReplyView(entry) for entry in entries[kept_entries:]]
        self._follows = True
        self._replace_from(kept_views, added)

    def last_reply(self) -> ReplyView | None:
        return next((view for view in reversed(self.views) if isinstance(view, ReplyView)), None)

    def redraw(self, view: View) -> None:
        self._draw_from(self.views.index(view))

    def _replace_from(self, first: int, views: Sequence[View]) -> None:
        self.views[first:] = views
        self._finished.clear()
        self._draw_from(first)
        self.refresh()

    def _draw_from(self, first: int) -> None:
        if not self._look:
            return
        top = self._starts[first] if first < len(self._starts) else len(self._lines)
        before = self._lines[top:]
        del self._starts[first:], self._lines[top:]
        for view in self.views[first:]:
            self._starts.append(len(self._lines))
            self._lines += [[], *view.lines(self._look)]
        self.virtual_size = Size(0, len(self._lines))
        if self._follows and self.scroll_y != self.max_scroll_y:
            self.scroll_end(animate=False, immediate=True, force=True, x_axis=False)
        for y, (old, new) in enumerate(zip_longest(before, self._lines[top:]), top):
            if old is not new and old != new:
                self._finished.discard(y)
                self.refresh_line(y)

    def _finish(self, y: int) -> Strip:
        segments: Line = []
        if self._look and y < len(self._lines):
            index = bisect_right(self._starts, y) - 1
            if y != self._starts[index]:
                segments = [Segment(" "), self.views[index].margin(self._look), *self._lines[y]]
        style = self.rich_style
        strip = Strip(Segment.apply_style(segments, style)).adjust_cell_length(self.size.width, style)
        for line_filter in self.get_line_filters():
            strip = strip.apply_filter(line_filter, self.background_colors[1])
        return strip

    def render_lines(self, crop: Region) -> list[Strip]:
        """In place of Textual's, whose cache is by row on screen, and so is lost whenever the view scrolls."""
        strips = []
        for y in crop.translate(self.scroll_offset).line_range:
            if y not in self._finished:
                self._finished[y] = self._finish(y)
            strips.append(self._finished[y].crop(crop.x, crop.right))
        return strips
