"""Asks whether a tool may run."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from strata_cli.base.text import printable
from strata_cli.sessions.saved_chat import headline
from strata_cli.sessions.tools.loop import CONSENT_WORDS, Consent, QuestionStep
from strata_cli.tui.composer import LineInput


class CallDialog(ModalScreen[Consent | None]):
    """It may open while the user is typing a message, so no single key says yes. None stands for a stop."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,ctrl+c", "dismiss(None)", priority=True),
        ("up", "scroll_lines(-1)"),
        ("down", "scroll_lines(1)"),
    ]

    def __init__(self, question: QuestionStep) -> None:
        super().__init__()
        self._label, self._text = headline(question.tool.label, 200), question.describe_arguments()
        self.arguments = VerticalScroll(Label(self._text, markup=False), can_focus=False)

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog"):
            title = f"Run {self._label}? Its arguments have {len(self._text):,} characters:"
            yield Label(printable(title), markup=False)
            yield self.arguments
            yield LineInput(placeholder="Type y, n or a, and press Enter")
            yield Label("y: yes    n: no    a: always, until you quit    Esc: stop    ↑↓: scroll", classes="keys")

    def action_scroll_lines(self, lines: int) -> None:
        self.arguments.scroll_relative(y=lines, animate=False)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if consent := CONSENT_WORDS.get(event.value.strip().lower()):
            self.dismiss(consent)
        else:
            event.input.select_all()  # so that the answer replaces it
