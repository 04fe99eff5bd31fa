"""Markdown that grows as a reply streams. It keeps its lines, and renders only the last block again."""

from collections.abc import Iterator

from markdown_it.token import Token

from strata_cli.base.text import printable
from strata_cli.tui.look import Line, Look
from strata_cli.tui.markdown.blocks import block_lines, code_lines, fence_title, split_blocks
from strata_cli.tui.markdown.parser import parse

# A long code block is highlighted in pieces, so that its end costs no more than its start.
_SHORTEST_PIECE, _LONGEST_PIECE = 8, 48  # lines


def _blocks(text: str) -> Iterator[list[Token]]:
    """The top-level blocks. Each item of a list counts as one."""
    for block in split_blocks(parse(text)):
        if block[0].type.endswith("list_open"):
            yield from split_blocks(block[1:-1])
        else:
            yield block


def _pieces(code: str) -> Iterator[str]:
    """They end at blank lines where they can, since those are seldom inside a string or a comment."""
    lines, start = code.removesuffix("\n").split("\n"), 0
    for end, line in enumerate(lines, 1):
        enough = _LONGEST_PIECE if line.strip() else _SHORTEST_PIECE
        if end == len(lines) or end - start >= enough:
            yield "\n".join(lines[start:end]) + "\n"
            start = end


class StreamedMarkdown:
    def __init__(self) -> None:
        self._text = ""
        self._look: Look | None = None
        self._lines: list[Line] = []
        self._settled = (0, 0)  # the source's lines, and the rendered lines, that more text can't change
        self._highlighted: dict[tuple[str, str], list[Line]] = {}

    def lines(self, text: str, look: Look) -> list[Line]:
        if (text, look) != (self._text, self._look):
            if look != self._look or not text.startswith(self._text):
                self._settled, self._highlighted = (0, 0), {}
            self._text, self._look = text, look
            self._render_tail(look)
        return self._lines

    def _fence_lines(self, fence: Token, look: Look) -> list[Line]:
        *finished, last = _pieces(fence.content)
        lines = fence_title(fence, look)
        for piece in finished:
            if (piece, fence.info) not in self._highlighted:
                self._highlighted[piece, fence.info] = code_lines(piece, fence.info, look)
            lines += self._highlighted[piece, fence.info]
        return lines + code_lines(last, fence.info, look)

    def _render_tail(self, look: Look) -> None:
        first_source, first_rendered = self._settled
        del self._lines[first_rendered:]
        source = printable(self._text).split("\n")
        for tokens in _blocks("\n".join(source[first_source:])):
            opening = tokens[0]
            line = first_source + (opening.map or [0])[0]
            if line < len(source) - 2:  # until its first two lines are whole, a block may yet join the one before it
                self._settled = (line, len(self._lines))
            is_tight_item = opening.type == "list_item_open" and source[line - 1].strip()
            if self._lines and not is_tight_item:
                self._lines.append([])
            self._lines += self._fence_lines(opening, look) if opening.type == "fence" else block_lines(tokens, look)
