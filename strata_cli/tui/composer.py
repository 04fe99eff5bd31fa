"""Where the user types."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix

from textual import events
from textual.message import Message
from textual.widgets import Input, TextArea

from strata_cli.base.text import printable

# Terminals send a pasted line break as a carriage return, and TextArea can't hold Unicode's own separators.
_LINE_BREAK = re.compile("\r\n?|[\u2028\u2029]")


def _overlooked_text(event: events.Key) -> str:
    """Text that Textual would drop, because str.isprintable is false for it.

    That is joiners, direction marks, every space but the plain one, private-use glyphs, and emoji newer than Python.
    """
    text = event.character or ""
    return "" if event.is_printable or any(unicodedata.category(each) in ("Cc", "Cs") for each in text) else text


class LineInput(Input):
    async def _on_key(self, event: events.Key) -> None:
        if text := _overlooked_text(event):
            self.replace(text, *self.selection)
            event.stop()
            event.prevent_default()


class Composer(TextArea):
    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self, complete: Callable[[str], list[str]]) -> None:
        super().__init__(
            placeholder="Enter sends, Ctrl+J adds a line, / lists the commands", highlight_cursor_line=False
        )
        self.cursor_blink = False  # each blink is a repaint
        self._sent: list[str] = []
        self._complete = complete
        self._recalled = 0  # how far back in `_sent`
        self._unsent = ""

    def put(self, text: str) -> None:
        self.load_text(printable(text))
        self.move_cursor(self.document.end)

    def recall_only(self, messages: list[str]) -> None:
        """Up and Down go through these, and nothing that was typed before."""
        self._sent, self._recalled, self._unsent = messages, 0, ""

    def _recall(self, step: int) -> None:
        if not 0 <= self._recalled + step <= len(self._sent):
            return
        self._unsent = self._unsent if self._recalled else self.text
        self._recalled += step
        self.put(self._sent[-self._recalled] if self._recalled else self._unsent)

    def _submit(self) -> None:
        text = self.text
        if text.strip():
            if self._sent[-1:] != [text]:
                self._sent.append(text)
            self._recalled = 0
            self.put("")
            self.post_message(self.Submitted(text))

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            self._submit()
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif text := _overlooked_text(event):
            self.replace(_LINE_BREAK.sub("\n", text), *self.selection, maintain_selection_offset=False)
        elif event.key == "tab":
            self.put(max(self.text, commonprefix(self._complete(self.text)), key=len))  # noqa: RUF071
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(-1)
        else:
            return
        event.stop()
        event.prevent_default()

    async def _on_paste(self, event: events.Paste) -> None:
        event.text = printable(_LINE_BREAK.sub("\n", event.text))  # TextArea's own handler runs next
