"""The conversation on screen."""

from collections.abc import Sequence

from textual.containers import VerticalScroll
from textual.widget import Widget

from strata_cli.chat.saved import Entry
from strata_cli.tui.messages import Note, ReplyView, UserView


class HistoryView(VerticalScroll, can_focus=False):
    def _view_of(self, entry: Entry) -> Widget:
        return UserView(entry) if entry.role == "user" else ReplyView(entry)

    async def add(self, widget: Widget) -> None:
        await self.mount(widget)
        self.anchor()

    async def note(self, text: str, *, problem: bool = False) -> None:
        await self.add(Note(text, problem=problem))

    async def show(self, entries: Sequence[Entry]) -> None:
        """Keeps the views that already show the first of these, and drops all that comes after them."""
        kept = 0
        stale: list[Widget] = []
        for child in self.children:
            if not stale and kept < len(entries) and isinstance(child, Note):
                continue
            if not stale and kept < len(entries) and getattr(child, "entry", None) is entries[kept]:
                kept += 1
            else:
                stale.append(child)
        await self.remove_children(stale)
        await self.mount_all(map(self._view_of, entries[kept:]))
        self.anchor()

    def last_reply(self) -> ReplyView | None:
        return next((child for child in reversed(self.children) if isinstance(child, ReplyView)), None)
