"""What the engine asks of whatever divides a reply into reasoning, answer and calls."""

from strata_cli.engine.types.events import Content, Text


class Parser:
    """This one takes everything as the answer, as a raw completion does."""

    thinking = False
    thinking_was_cut = False  # set by the engine, when it closes the thinking itself
    inside_tag = False  # part of what may be a tag is held back
    turn_over = False

    def keeps(self, control_token: str) -> bool:
        """Whether a control token's spelling should be fed in."""
        return True

    def feed(self, text: str) -> list[Content]:
        return [Text(text)] if text else []

    def finish(self) -> list[Content]:
        return []
