"""Prompts that ask a model for the code between a prefix and a suffix."""

from bisect import bisect_left
from collections.abc import Sequence

from strata_cli.base.errors import ContextOverflowError, RequestError
from strata_cli.chat.chat_model import ChatModel
from strata_cli.engine.types.messages import PromptPart

OtherFile = tuple[str, str]  # its name, and a piece of its text


class InfillPrompt:
    """The user's text stays text, even if it spells one of the marks."""

    def __init__(self, model: ChatModel, prefix: str | list[int], suffix: str) -> None:
        if not (marks := model.engine.info.infill):
            raise RequestError(
                f"{model.name} has no tokens for filling in the middle, so it can't take a suffix.\n"
                "Name a code model that has them, such as Qwen3-Coder."
            )
        self._model, self._marks = model, marks
        before = model.prompter.as_text(prefix) if isinstance(prefix, str) else [prefix]
        self._gap = [[marks.prefix], *before, [marks.suffix], *model.prompter.as_text(suffix), [marks.middle]]

    def _preamble(self, others: Sequence[OtherFile]) -> list[PromptPart]:
        """As Qwen's and StarCoder's training data lay out a repository. Other models get plain headings."""
        marks, as_text, parts = self._marks, self._model.prompter.as_text, list[PromptPart]()
        if marks.file is None:
            return as_text("".join(f"--- {name} ---\n{text}\n\n" for name, text in others))
        if marks.repository is not None:
            parts += [[marks.repository], "project\n"]
        for name, text in (*others, ("current", "")):
            parts += [[marks.file], *as_text(f"{name}\n{text}")]
        return parts

    def tokens(self, others: Sequence[OtherFile] = (), *, add_bos: bool = True) -> list[int]:
        preamble = self._preamble(others) if others else []
        return self._model.engine.tokenize([*preamble, *self._gap], add_bos=add_bos)

    def newest_that_fit(self, others: Sequence[OtherFile], most_tokens: int) -> Sequence[OtherFile]:
        """Editors send the pieces oldest first, and leave it to the server to drop what it has no room for."""

        def fits(dropped: int) -> bool:
            try:
                return len(self.tokens(others[dropped:])) <= most_tokens
            except ContextOverflowError:
                return False

        return others if not others or fits(0) else others[bisect_left(range(len(others)), True, 1, key=fits) :]
