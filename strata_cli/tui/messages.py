"""One message on screen. What a user or a model wrote is never read as markup, nor passed to the terminal raw."""

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.widgets import Collapsible, Static

from strata_cli.base.text import printable
from strata_cli.chat.saved import Entry
from strata_cli.chat.transcript import describe_ending
from strata_cli.engine.events import FinishReason
from strata_cli.tui.markdown import StreamedMarkdown

_SHOWN_CHARACTERS = 4000  # of a user's message, which may hold a whole file
_SHOWN_THINKING = 1200  # of the end of the thinking, while it is being written


class Note(Static):
    """Strata speaking for itself."""

    def __init__(self, text: str, *, problem: bool = False) -> None:
        super().__init__(printable(text), markup=False, classes="problem" if problem else "")


class UserView(Static):
    def __init__(self, entry: Entry) -> None:
        hidden = len(entry.text) - _SHOWN_CHARACTERS
        text = entry.text
        if hidden > 0:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]}\n… ({hidden:,} more characters, which the model does see) …\n{text[-half:]}"
        super().__init__("[picture]\n" * len(entry.pictures) + printable(text), markup=False)
        self.entry = entry


class ReplyView(VerticalGroup):
    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.entry, self.live = entry, False
        self._thoughts = Static(markup=False, classes="thoughts")
        self._thinking = Collapsible(self._thoughts, title="Thinking")
        self._answer = StreamedMarkdown()
        self._ending = Static(markup=False, classes="ending")
        self._shown = (-1, False)

    def compose(self) -> ComposeResult:
        yield from (self._thinking, self._answer, self._ending)

    def on_mount(self) -> None:
        self.catch_up()

    def catch_up(self) -> None:
        entry = self.entry
        thinking = self.live and not entry.text
        if self._shown != (len(entry.reasoning), thinking):
            if self._shown[1] != thinking:
                self._thinking.collapsed = not thinking
            self._shown = (len(entry.reasoning), thinking)
            self._thinking.display = bool(entry.reasoning)
            self._thoughts.update(printable(entry.reasoning[-_SHOWN_THINKING:] if thinking else entry.reasoning))
        self._answer.show(entry.text)
        self._ending.display = not self.live and entry.ending not in (
            FinishReason.END_OF_TURN,
            FinishReason.STOP_STRING,
        )
        if self._ending.display:
            self._ending.update(f"{describe_ending(entry.ending).capitalize()}. /continue goes on, /retry starts over.")

    def toggle_thinking(self) -> None:
        self._thinking.collapsed = not self._thinking.collapsed
