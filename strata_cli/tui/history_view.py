"""The conversation on screen.

It is one widget over a list of lines. With a widget for each message, Textual would lay them all out again for every
new line of a reply, and take a good part of a core from the model.
"""

from collections.abc import Sequence

from rich.segment import Segment
from textual import events
from textual.cache import LRUCache
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from strata_cli.sessions.saved_chat import Chat
from strata_cli.tui.look import Line, Look
from strata_cli.tui.message_lines import MessageLines
from strata_cli.tui.messages import Note, ReplyView, ResultView, UserView, View, view_of

_KEPT_STRIPS = 256  # more than a screen has rows


class HistoryView(ScrollView, can_focus=False):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self._messages = MessageLines()
        self._painted = LRUCache[int, tuple[Line, Strip]](_KEPT_STRIPS)
        self._look: Look | None = None
        self._follows = True  # keeps the last line in sight
        self._is_drawing = False

    @property
    def views(self) -> Sequence[View]:
        return self._messages.views

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.on_resize())

    def on_resize(self) -> None:
        look = Look.of(self.app, self.scrollable_content_region.width - 4)
        if look != self._look:
            self._messages.outdate(self.views)
        self._look = look
        self._painted.clear()
        self._draw()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if not self._is_drawing:
            self._follows = new_value >= self.max_scroll_y
            self._draw()

    def on_click(self, event: events.Click) -> None:
        """Folds or unfolds a user's message, a result, a reply's calls, or its thinking, whose title is line one."""
        offset = event.get_content_offset(self)
        if not offset or self.scroll_offset.y + offset.y >= self._messages.height:
            return
        index, place = self._messages.locate(self.scroll_offset.y + offset.y)
        view = self.views[index]
        if isinstance(view, UserView | ResultView):
            view.unfolded, self._follows = not view.unfolded, False
            self.redraw(view)
        elif isinstance(view, ReplyView) and place == 1 and view.entry.reasoning:
            self.toggle_thinking(view)
        elif isinstance(view, ReplyView) and view.entry.calls:
            view.shows_arguments, self._follows = not view.shows_arguments, False
            self.redraw(view)

    def toggle_thinking(self, view: View | None) -> None:
        if isinstance(view, ReplyView):
            view.toggle_thinking()
            if view is not self.last_reply():
                self._follows = False
            self.redraw(view)

    def note(self, text: str, *, problem: bool = False) -> None:
        self._replace_from(len(self.views), [Note(text, problem=problem)])

    def clear(self) -> None:
        self._replace_from(0, [])

    def show(self, chat: Chat) -> None:
        """Keeps the views that already show its first entries, and drops all that comes after them."""
        entries, kept_views, kept_entries = chat.entries, 0, 0
        for view in self.views:
            if kept_entries == len(entries) or view.entry not in (None, entries[kept_entries]):
                break
            kept_views += 1
            if view.entry:
                kept_entries += 1
        self._replace_from(kept_views, [view_of(entry) for entry in entries[kept_entries:]])
        self.remark_on(chat)

    def remark_on(self, chat: Chat) -> None:
        """Marks where the chat forks, and where its trim ends."""
        children, trimmed = chat.children(), chat.entries[: chat.preferences.first_entry]
        for view in self.views:
            if not view.entry:
                continue
            remarks, siblings = [], children[view.entry.parent]
            if len(siblings) > 1:
                remarks.append(f"Version {siblings.index(view.entry) + 1} of {len(siblings)}. /versions lists them.")
            if trimmed and view.entry is trimmed[-1]:
                remarks.append(f"── {chat.preferences.describe_trim()} /trim off sends them again.")
            if view.remarks != tuple(remarks):
                view.remarks = tuple(remarks)
                self._messages.outdate([view])
        self._draw()

    def last_reply(self) -> ReplyView | None:
        return next((view for view in reversed(self.views) if isinstance(view, ReplyView)), None)

    def redraw(self, view: View) -> None:
        self._messages.outdate([view])
        self._draw()

    def _replace_from(self, first: int, views: Sequence[View]) -> None:
        self._messages.replace_from(first, views)
        self._follows = True
        self._draw()

    def _draw(self) -> None:
        """Renders what has come near the screen, and has Textual repaint only the lines that changed."""
        if not self._look:
            return
        rows = self.scrollable_content_region.height
        top = self._messages.render_around(None if self._follows else self.scroll_offset.y, rows, self._look)
        self._is_drawing = True
        self.virtual_size = Size(0, self._messages.height)
        if top != self.scroll_offset.y:
            self.scroll_to(y=top, animate=False, immediate=True, force=True)
        self._is_drawing = False
        self._follows = top >= self.max_scroll_y
        for y in range(top, top + rows):
            if not self._is_painted(y):
                self.refresh_line(y)

    def _is_painted(self, y: int) -> bool:
        return y in self._painted and self._painted[y][0] == self._messages.line(y)

    def _paint(self, line: Line) -> Strip:
        style = self.rich_style
        strip = Strip(Segment.apply_style(line, style)).adjust_cell_length(self.size.width, style)
        for line_filter in self.get_line_filters():
            strip = strip.apply_filter(line_filter, self.background_colors[1])
        return strip

    def render_lines(self, crop: Region) -> list[Strip]:
        """In place of Textual's, whose cache is by row on screen, and so is lost whenever the view scrolls."""
        strips = []
        for y in crop.translate(self.scroll_offset).line_range:
            if not self._is_painted(y):
                line = self._messages.line(y)
                self._painted.discard(y)  # Textual's cache never replaces a value
                self._painted[y] = (line, self._paint(line))
            strips.append(self._painted[y][1].crop(crop.x, crop.right))
        return strips
