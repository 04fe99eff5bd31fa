"""Markdown that grows as a reply streams. It keeps its lines, and renders only the last block again."""

from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it.token import Token

from strata_cli.base.text import printable
from strata_cli.tui.look import Line, Look
from strata_cli.tui.markdown.blocks import block_lines, code_lines, fence_title, split_blocks
from strata_cli.tui.markdown.parser import parse

# A long code block is highlighted in pieces, so that its end costs no more than its start.
_SHORTEST_PIECE, _LONGEST_PIECE = 8, 48  # lines
_CONTINUED = "continued"
_TABLE_ROWS = 40  # after which the header is repeated, so that more rows can't change the widths of those before


def _table_pieces(table: list[Token]) -> Iterator[list[Token]]:
    """Splits a long table into tables of `_TABLE_ROWS` rows that repeat its header.

    Each after the first is marked `_CONTINUED`, and its `map` is the source's line of its first row.
    """
    header, *bodies = split_blocks(table[1:-1])
    rows = [row for body in bodies for row in split_blocks(body[1:-1])]
    for start in range(0, max(len(rows), 1), _TABLE_ROWS):
        opening = table[0].copy(map=rows[start][0].map, info=_CONTINUED) if start else table[0]
        yield [opening, *header, *(token for row in rows[start : start + _TABLE_ROWS] for token in row), table[-1]]


def _blocks(text: str) -> Iterator[list[Token]]:
    """The top-level blocks. Each item of a list counts as one."""
    for block in split_blocks(parse(text)):
        if block[0].type.endswith("list_open"):
            yield from split_blocks(block[1:-1])
        elif block[0].type == "table_open":
            yield from _table_pieces(block)
        else:
            yield block


def _pieces(code: str) -> Iterator[str]:
    """Splits code for highlighting, at blank lines if it can, since those are seldom in a string or a comment."""
    lines, start = code.removesuffix("\n").split("\n"), 0
    for end, line in enumerate(lines, 1):
        enough = _LONGEST_PIECE if line.strip() else _SHORTEST_PIECE
        if end == len(lines) or end - start >= enough:
            yield "\n".join(lines[start:end]) + "\n"
            start = end


@dataclass(frozen=True)
class _Settled:
    """The start of the reply that is final: text that arrives later can't change how it is drawn."""

    source_lines: int = 0
    rendered_lines: int = 0
    table_header: tuple[str, ...] = ()  # the source's two lines, if what follows goes on with a table


class StreamedMarkdown:
    def __init__(self) -> None:
        self._text = ""
        self._look: Look | None = None
        self._lines: list[Line] = []
        self._settled = _Settled()
        self._highlighted: dict[tuple[str, str], list[Line]] = {}

    def lines(self, text: str, look: Look) -> list[Line]:
        if (text, look) != (self._text, self._look):
            if look != self._look or not text.startswith(self._text):
                self._settled, self._highlighted = _Settled(), {}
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
        del self._lines[self._settled.rendered_lines :]
        source, header = printable(self._text).split("\n"), self._settled.table_header
        first = self._settled.source_lines - len(header)
        source[first : first + len(header)] = header
        for tokens in _blocks("\n".join(source[first:])):
            opening = tokens[0]
            line = first + (opening.map or [0])[0]
            is_continued = opening.type == "table_open" and opening.info == _CONTINUED
            if not is_continued:
                header = tuple(source[line : line + 2])
            # Until its first two lines are whole, a block may yet join the one before it.
            if self._settled.source_lines < line < len(source) - 2:
                self._settled = _Settled(line, len(self._lines), header if is_continued else ())
            is_tight_item = opening.type == "list_item_open" and source[line - 1].strip()
            if self._lines and not is_tight_item:
                self._lines.append([])
            self._lines += self._fence_lines(opening, look) if opening.type == "fence" else block_lines(tokens, look)
