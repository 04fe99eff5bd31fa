"""Markdown's blocks, as lines. Rich's own renderer cuts cells, and drops titles and what is deeply nested."""

from collections.abc import Iterator
from dataclasses import replace

from markdown_it.token import Token
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.text import Text

from strata_cli.tui.look import Line, Look
from strata_cli.tui.markdown.inline import inline_text
from strata_cli.tui.markdown.tables import table_lines

_NARROWEST = 10  # nothing is indented so far that it has fewer cells than this


def split_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    """The outermost blocks, each from its opening token to its closing one."""
    start = depth = 0
    for end, token in enumerate(tokens, 1):
        depth += token.nesting
        if depth == 0:
            yield tokens[start:end]
            start = end


def _indented(tokens: list[Token], look: Look, first: Segment, later: Segment) -> list[Line]:
    """The blocks inside a quote or an item, with `first` before their first line and `later` before the others."""
    has_room = look.width - first.cell_length >= _NARROWEST
    inner = replace(look, width=look.width - first.cell_length) if has_room else look
    lines: list[Line] = []
    for block in split_blocks(tokens[1:-1]):
        if lines and not block[0].type.endswith("list_open"):
            lines.append([])
        lines += block_lines(block, inner)
    if not has_room:
        return [*look.render(Text(first.text), first.style), *lines]
    return [[later if number else first, *line] for number, line in enumerate(lines or [[]])]


def _item_lines(tokens: list[Token], look: Look) -> list[Line]:
    item = tokens[0]
    bullet = " + " if item.markup == "+" else " • "  # beside a minus, a plus means something: pros, or added lines
    marker = f"{item.info:>2}{item.markup} " if item.info else bullet
    return _indented(tokens, look, Segment(marker, look.accent), Segment(" " * len(marker)))


def fence_title(fence: Token, look: Look) -> list[Line]:
    """What follows the opening backticks: the language, and sometimes a file's name."""
    return look.render(Text(fence.info.strip()), look.muted) if fence.info.strip() else []


def code_lines(code: str, info: str, look: Look) -> list[Line]:
    language = (info.split() or ["text"])[0]
    code = code.expandtabs(4)
    text = Syntax("", language, theme="github-dark" if look.dark else "default", word_wrap=True).highlight(code)
    if text.plain != code:  # some lexers rewrite or skip what they don't expect
        text = Text(code, text.style, justify="left")
    text.remove_suffix("\n")
    background = look.console.get_style(text.style)
    edge = Segment(" ", background)
    return [[edge, *line, edge] for line in replace(look, width=look.width - 2).render(text, background, pad=True)]


def block_lines(tokens: list[Token], look: Look) -> list[Line]:
    opening = tokens[0]
    match opening.type:
        case "fence" | "code_block":
            return [*fence_title(opening, look), *code_lines(opening.content, opening.info, look)]
        case "bullet_list_open" | "ordered_list_open":
            return [line for item in split_blocks(tokens[1:-1]) for line in _item_lines(item, look)]
        case "list_item_open":
            return _item_lines(tokens, look)
        case "blockquote_open":
            bar = Segment("▌ ", look.accent)
            return _indented(tokens, look, bar, bar)
        case "table_open":
            return table_lines(tokens, look)
        case "hr":
            return [[Segment("─" * look.width, look.muted)]]
        case "heading_open":
            return look.render(inline_text(tokens[1], look), look.accent + Style(bold=True))
        case _:
            return look.render(inline_text(tokens[1], look))
