"""One message, as lines. What a user or a model wrote is never read as markup, nor passed to the terminal raw."""

from abc import ABC, abstractmethod
from dataclasses import replace

from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from strata_cli.base.text import printable
from strata_cli.sessions.endings import describe_ending, is_whole
from strata_cli.sessions.saved_chat import Entry, describe_call
from strata_cli.tui.look import Line, Look
from strata_cli.tui.markdown.streaming import StreamedMarkdown

_SHOWN_CHARACTERS = 4000  # of a user's message, until it is unfolded
_SHOWN_THINKING = 1200  # at least this much of the end of the thinking, while it is being written
_MARGIN = Segment("  ")


def _plain(text: str, look: Look, style: Style, *, pad: bool = False) -> list[Line]:
    return look.render(Text(printable(text)), style, pad=pad)


class View(ABC):
    entry: Entry | None = None
    remarks: tuple[str, ...] = ()  # on its place in the chat, shown below it

    def margin(self, look: Look) -> Segment:
        return _MARGIN

    @abstractmethod
    def lines(self, look: Look) -> list[Line]:
        """Without the margin, which is two cells wide."""

    def whole_lines(self, look: Look) -> list[Line]:
        """With the gap above it, the margin and the remarks."""
        margin = [Segment(" "), self.margin(look)]
        remarks = [line for remark in self.remarks for line in _plain(remark, look, look.warning)]
        return [[], *([*margin, *line] for line in self.lines(look)), *([Segment("   "), *line] for line in remarks)]


class Note(View):
    """Strata speaking for itself."""

    def __init__(self, text: str, *, problem: bool = False) -> None:
        self._text, self._problem = text, problem

    def lines(self, look: Look) -> list[Line]:
        return _plain(self._text, look, look.error if self._problem else look.muted)


class UserView(View):
    entry: Entry

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.unfolded = False

    def margin(self, look: Look) -> Segment:
        return Segment("▌ ", look.accent + look.panel)

    def lines(self, look: Look) -> list[Line]:
        pieces = []
        for attachment in self.entry.attachments:
            if self.unfolded and isinstance(attachment.content, str):
                pieces += [f"▼ {attachment.describe()}", attachment.content]
            else:
                pieces.append(f"▶ {attachment.describe()}")
        text = self.entry.text
        if not self.unfolded and (hidden := len(text) - _SHOWN_CHARACTERS) > 0:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]}\n… ({hidden:,} more characters, which a click shows) …\n{text[-half:]}"
        return _plain("\n".join([*pieces, text]), look, look.panel, pad=True)


class ReplyView(View):
    entry: Entry

    def __init__(self, entry: Entry) -> None:
        self.entry, self.live = entry, False
        self.unfolded: bool | None = None  # until the user chooses, the thinking shows only while it is being written
        self.shows_arguments = False  # in full
        self._answer = StreamedMarkdown()
        self._thoughts: tuple[str, Look, list[Line]] | None = None

    @property
    def _is_thinking(self) -> bool:
        return self.live and not self.entry.text

    @property
    def _shows_thinking(self) -> bool:
        return self._is_thinking if self.unfolded is None else self.unfolded

    def toggle_thinking(self) -> None:
        self.unfolded = not self._shows_thinking

    def _thought_lines(self, look: Look) -> list[Line]:
        text = self.entry.reasoning.strip()
        if self._is_thinking:
            # The start moves in jumps, so that the lines aren't wrapped anew with every word.
            text = text[max(0, len(text) // _SHOWN_THINKING - 1) * _SHOWN_THINKING :]
        if not self._thoughts or self._thoughts[:2] != (text, look):
            lines = _plain(text, replace(look, width=look.width - 2), look.muted + Style(italic=True))
            self._thoughts = (text, look, [[_MARGIN, *line] for line in lines])
        return self._thoughts[2]

    def lines(self, look: Look) -> list[Line]:
        lines: list[Line] = []
        if self.entry.reasoning:
            lines.append([Segment(f"{'▼' if self._shows_thinking else '▶'} Thinking", look.muted)])
            lines += self._thought_lines(look) if self._shows_thinking else []
            if self.entry.text:
                lines.append([])
        lines += self._answer.lines(self.entry.text, look)
        for call in self.entry.calls:
            text = f"▼ Calls {call.name} {call.arguments}" if self.shows_arguments else f"▶ Calls {describe_call(call)}"
            is_cut = not self.live and not self.entry.runnable_calls
            lines += _plain(f"{text} (not run)" if is_cut else text, look, look.accent)
        if not self.live and not is_whole(self.entry.ending):
            ending = describe_ending(self.entry.ending).capitalize()
            lines += _plain(f"{ending}. /continue goes on, /retry starts over.", look, look.warning)
        return lines


class ResultView(View):
    """What a tool returned. It is plain text, and never Markdown."""

    entry: Entry

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.unfolded = False

    def lines(self, look: Look) -> list[Line]:
        style = look.warning if self.entry.failed else look.muted
        if self.unfolded:
            return _plain(f"▼ {self.entry.tool}\n{self.entry.text}", look, style)
        return _plain(f"▶ {self.entry.describe_result()}", look, style)


def view_of(entry: Entry) -> View:
    if entry.role == "assistant":
        return ReplyView(entry)
    return UserView(entry) if entry.role == "user" else ResultView(entry)
