"""What the engine asks of whatever divides a reply into reasoning, answer and calls."""

from strata_cli.engine.types.events import Content, Text


class Parser:
    """The base class takes everything as the answer, as a raw completion does."""

    thinking = False
    thinking_was_cut = False  # set by the engine, when it closes the thinking itself
    may_think = True  # cleared by the engine, when it has closed the thinking for the last time
    inside_tag = False  # part of what may be a tag is held back
    turn_over = False
    reached_limit = False  # one of the request's, which ends the reply as its cap would
    called_while_thinking = False
    call_is_broken = False  # the last call is unfinished, or is not one that may be made
    interjection = ""  # text for the engine to write in the model's place. The engine clears it.
    calls_read = 0  # whole or not
    markup = ""  # spells the special tokens that mean something to it

    def keeps(self, control_token: str) -> bool:
        """Whether a control token's spelling should be fed in."""
        return True

    def call_opened_by(self, piece: str) -> str | None:
        """If feeding this text would open a call, the text held back so far, which may be empty. Otherwise None."""
        return None

    def feed(self, text: str) -> list[Content]:
        return [Text(text)] if text else []

    def note_overruled(self) -> None:
        """A grammar has refused the text that the model chose, and other text comes next."""

    def finish(self, *, was_cut: bool = False) -> list[Content]:
        return []
