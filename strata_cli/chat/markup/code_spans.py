"""Follows Markdown's code spans and fences through a text. A call's tag inside one is only a mention."""

import re

_PIECES = re.compile(r"`+|\n|[^`\n]+")


class CodeSpans:
    def __init__(self) -> None:
        self._opened_by = 0  # backticks
        self._fenced = False
        self._run = 0  # backticks at the end of the text, of which more may come
        self._line_is_blank = True

    def _after_run(self) -> int:
        if not self._opened_by:
            return self._run
        closes = self._run == self._opened_by or (self._fenced and self._run > self._opened_by)
        return 0 if closes else self._opened_by

    @property
    def inside(self) -> bool:
        return bool(self._after_run())

    def feed(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if piece[0] == "`":
                self._run += len(piece)
                continue
            if not self._opened_by:
                self._fenced = self._run >= 3 and self._line_is_blank
            self._line_is_blank = piece == "\n" or (self._line_is_blank and not self._run and piece.isspace())
            # A span ends with its line, so that a stray backtick can't hide a call.
            self._opened_by, self._run = 0 if piece == "\n" and not self._fenced else self._after_run(), 0
