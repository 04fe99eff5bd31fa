"""Markdown that grows as a reply streams. It keeps its lines, and renders only the last block again."""

from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.syntax import Syntax
from rich.theme import Theme

from strata_cli.base.text import printable
from strata_cli.tui.look import Line, Look

# HTML is off, so that tags in a reply show as they were written.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_ACCENTED = ("code", "link", "link_url", "item.number", "block_quote", "table.border", "table.header")
_PIECE_LINES = 24  # a long code block is highlighted in pieces, so that its end costs no more than its start


def code_blocks(text: str) -> list[str]:
    return [token.content for token in _PARSER.parse(text) if token.type in ("fence", "code_block")]


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).removesuffix("\n")
        yield Syntax(code, self.lexer_name, theme=self.theme, word_wrap=True, padding=(0, 1))


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Item(markdown.ListItem):
    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        return super().render_number(console, options, number, max(last_number, 10))  # lines up with later items


class _Blocks(markdown.Markdown):
    elements: ClassVar = {
        **markdown.Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "list_item_open": _Item,
    }


# Made once, since each builds a parser. With hyperlinks off, a link's address is shown, and can't hide behind its text.
_RENDERER = _Blocks("", hyperlinks=False)


def _blocks(text: str) -> Iterator[tuple[int, list[Token]]]:
    """The top-level blocks, each with the number of its first line. Each item of a list is a list of its own."""
    block: list[Token] = []
    for token in _PARSER.parse(text):
        block.append(token)
        if token.level == 1 and token.type == "list_item_close":
            opening, item = block[0], block[1]
            numbered = opening.copy(attrs={"start": int(item.info or 1)})
            closing = opening.copy(type=opening.type.replace("open", "close"), nesting=-1)
            yield (item.map or [0])[0], [numbered, *block[1:], closing]
            block = [opening]
        elif token.level == 0 and token.nesting <= 0:
            if not token.type.endswith("list_close"):
                yield (block[0].map or [0])[0], block
            block = []


@lru_cache(1)
def _theme(accent: Style) -> Theme:
    styles = {f"markdown.h{level}": accent + Style(bold=True) for level in range(1, 7)}
    styles |= {f"markdown.{name}": accent for name in _ACCENTED}
    return Theme(styles | {"markdown.list": Style()}, inherit=False)


def _render(tokens: list[Token], look: Look) -> list[Line]:
    for token in (inner for outer in tokens for inner in (outer, *(outer.children or ()))):
        token.content = printable(token.content)  # &#27; is an escape too
    _RENDERER.parsed, _RENDERER.code_theme = tokens, "github-dark" if look.dark else "default"
    with look.console.use_theme(_theme(look.accent)):
        lines = look.render(_RENDERER)
    if tokens[0].type == "fence":
        return lines
    filled = [y for y, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
    return lines[filled[0] : filled[-1] + 1] if filled else []


class StreamedMarkdown:
    def __init__(self) -> None:
        self._text = ""
        self._look: Look | None = None
        self._lines: list[Line] = []
        self._settled = (0, 0)  # the source's lines, and the rendered lines, that more text can't change
        self._pieces: dict[tuple[str, str], list[Line]] = {}

    def lines(self, text: str, look: Look) -> list[Line]:
        if (text, look) != (self._text, self._look):
            if look != self._look or not text.startswith(self._text):
                self._settled, self._pieces = (0, 0), {}
            self._text, self._look = text, look
            self._render_tail(look)
        return self._lines

    def _render_fence(self, fence: Token, look: Look) -> list[Line]:
        # Pieces end at blank lines, which are seldom inside a string or a comment.
        lines, rendered, start = fence.content.removesuffix("\n").split("\n"), list[Line](), 0
        for end, line in enumerate(lines, 1):
            if end == len(lines) or end - start >= (_PIECE_LINES // 3 if not line.strip() else _PIECE_LINES * 2):
                key = (fence.info, "\n".join(lines[start:end]) + "\n")
                piece = self._pieces.get(key) or _render([fence.copy(content=key[1])], look)
                if end < len(lines):
                    self._pieces[key] = piece
                rendered, start = rendered + piece, end
        return rendered

    def _render_tail(self, look: Look) -> None:
        first_source, first_rendered = self._settled
        del self._lines[first_rendered:]
        source = printable(self._text).split("\n")
        for offset, tokens in _blocks("\n".join(source[first_source:])):
            line, kind = first_source + offset, tokens[0].type
            if line < len(source) - 1:  # a block whose first line is unfinished may yet join the one before it
                self._settled = (line, len(self._lines))
            if self._lines and not (kind.endswith("list_open") and source[line - 1].strip()):
                self._lines.append([])
            self._lines += self._render_fence(tokens[0], look) if kind == "fence" else _render(tokens, look)
