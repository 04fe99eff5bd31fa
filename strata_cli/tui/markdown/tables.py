"""Tables, whose cells are wrapped and never cut."""

from dataclasses import replace
from itertools import zip_longest

from markdown_it.token import Token
from rich.console import JustifyMethod
from rich.segment import Segment
from rich.text import Text

from strata_cli.tui.look import Line, Look
from strata_cli.tui.markdown.inline import inline_text

_GAP = "  "
_NARROWEST_COLUMN = 8  # that text is wrapped to
_JUSTIFY: dict[object, JustifyMethod] = {"text-align:right": "right", "text-align:center": "center"}


def _rows(tokens: list[Token], look: Look) -> list[list[Text]]:
    rows: list[list[Text]] = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(inline_text(token, look))
            rows[-1][-1].expand_tabs(1)
    for heading in rows[0]:
        heading.stylize(look.accent)
    return rows


def _column_widths(rows: list[list[Text]], width: int) -> list[int] | None:
    """Narrows the widest columns until the table fits. None if it can't."""
    wanted = [max(2, *(cell.cell_len for cell in column)) for column in zip(*rows, strict=True)]
    room = width - len(_GAP) * (len(wanted) - 1)
    for limit in range(width, _NARROWEST_COLUMN - 1, -1):
        widths = [min(each, limit) for each in wanted]
        if sum(widths) <= room:
            return widths
    return None


def _stacked(rows: list[list[Text]], look: Look) -> list[Line]:
    """Each cell on a line of its own, after its column's heading."""
    headings, *body = rows
    if not body:
        return look.render(Text("\n").join(headings))
    records = [
        Text("\n").join(Text.assemble(heading, ": ", cell) for heading, cell in zip(headings, row, strict=True))
        for row in body
    ]
    return look.render(Text("\n\n").join(records))


def _row_lines(row: list[Text], columns: list[Look]) -> list[Line]:
    cells = [column.render(cell, pad=True) for cell, column in zip(row, columns, strict=True)]
    lines = []
    for pieces in zip_longest(*cells):
        line: Line = []
        for piece, column in zip(pieces, columns, strict=True):
            line += [*(piece or [Segment(" " * column.width)]), Segment(_GAP)]
        lines.append(line[:-1])
    return lines


def table_lines(tokens: list[Token], look: Look) -> list[Line]:
    rows = _rows(tokens, look)
    widths = _column_widths(rows, look.width)
    if not widths:
        return _stacked(rows, look)
    alignments = [_JUSTIFY.get(token.attrs.get("style")) for token in tokens if token.type == "th_open"]
    for row in rows:
        for cell, alignment in zip(row, alignments, strict=True):
            cell.justify = alignment
    columns = [replace(look, width=width) for width in widths]
    rule = [Segment(_GAP.join("─" * width for width in widths), look.accent)]
    return [*_row_lines(rows[0], columns), rule, *(line for row in rows[1:] for line in _row_lines(row, columns))]
