"""Markdown that grows as a reply streams.

Textual's own Markdown makes a widget of every block and lays them all out again on each change, which takes a
good part of the core that the model needs. This keeps rendered lines, and renders only the last block again.
"""

from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.syntax import Syntax
from rich.theme import Theme
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from strata_cli.base.text import printable

# HTML is off, so that tags in a reply show as they were written.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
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


class _Blocks(markdown.Markdown):
    elements: ClassVar = {**markdown.Markdown.elements, "fence": _Code, "code_block": _Code, "heading_open": _Heading}

    def __init__(self, tokens: list[Token], code_theme: str) -> None:
        # With hyperlinks off, a link's address is shown, and can't hide behind its text.
        super().__init__("", code_theme=code_theme, hyperlinks=False)
        self.parsed = tokens
        for token in (inner for outer in tokens for inner in (outer, *(outer.children or ()))):
            token.content = printable(token.content)  # &#27; is an escape too


def _top_level_blocks(text: str) -> Iterator[tuple[int, list[Token]]]:
    """Each with the number of its first line."""
    block: list[Token] = []
    for token in _PARSER.parse(text):
        block.append(token)
        if token.level == 0 and token.nesting <= 0:
            yield (block[0].map or [0])[0], block
            block = []


class StreamedMarkdown(Widget):
    DEFAULT_CSS = "StreamedMarkdown { height: auto; }"

    def __init__(self) -> None:
        super().__init__()
        self._text = ""
        self._look: tuple[int, str] | None = None  # the width and theme that the lines were rendered for
        self._lines: list[Strip] = []
        self._settled = (0, 0)  # the source's lines, and the rendered lines, that more text can't change
        self._pieces: dict[tuple[str, str], list[Strip]] = {}

    def show(self, text: str) -> None:
        text = printable(text)
        if text == self._text:
            return
        if not text.startswith(self._text):
            self._settled = (0, 0)
        self._text, before = text, self._lines.copy()
        if self._look is None:
            self.refresh(layout=True)
            return
        self._render_tail()
        if len(self._lines) != len(before):
            self.refresh(layout=True)
            return
        changed = [
            y for y, (old, new) in enumerate(zip(before, self._lines, strict=True)) if old is not new and old != new
        ]
        if changed:
            self.refresh(Region(0, changed[0], self._look[0], changed[-1] + 1 - changed[0]))

    def _render_tokens(self, tokens: list[Token], width: int) -> list[Strip]:
        console, theme = self.app.console, self.app.current_theme
        accent = Style(color=self.app.theme_variables["text-primary"][:7])
        styles = {f"markdown.h{level}": accent + Style(bold=True) for level in range(1, 7)}
        styles |= {
            f"markdown.{name}": accent for name in ("code", "link", "link_url", "item.number", "list", "block_quote")
        }
        blocks = _Blocks(tokens, "github-dark" if theme.dark else "default")
        with console.use_theme(Theme({**styles, "markdown.list": Style()})):
            lines = console.render_lines(blocks, console.options.update(width=width, height=None), pad=False)
        strips = [Strip(line) for line in lines]
        if tokens[0].type != "fence":
            while strips and not strips[0].text.strip():
                del strips[0]
            while strips and not strips[-1].text.strip():
                strips.pop()
        return strips

    def _render_block(self, tokens: list[Token], width: int) -> list[Strip]:
        fence = tokens[0]
        if fence.type != "fence":
            return self._render_tokens(tokens, width)
        # Pieces end at blank lines, which are seldom inside a string or a comment.
        lines, strips, start = fence.content.removesuffix("\n").split("\n"), list[Strip](), 0
        for end, line in enumerate(lines, 1):
            if end == len(lines) or end - start >= (_PIECE_LINES // 3 if not line.strip() else _PIECE_LINES * 2):
                key = (fence.info, "\n".join(lines[start:end]) + "\n")
                piece = self._pieces.get(key) or self._render_tokens([fence.copy(content=key[1])], width)
                if end < len(lines):
                    self._pieces[key] = piece
                strips, start = strips + piece, end
        return strips

    def _render_tail(self) -> None:
        assert self._look
        first_source, first_rendered = self._settled
        del self._lines[first_rendered:]
        source = self._text.split("\n")[first_source:]
        for line, tokens in _top_level_blocks("\n".join(source)):
            if line < len(source) - 1:  # a block whose first line is unfinished may yet join the one before it
                self._settled = (first_source + line, len(self._lines))
            self._lines += [Strip.blank(0)] * bool(self._lines) + self._render_block(tokens, self._look[0])

    def _fit(self, width: int) -> None:
        if self._look != (look := (max(width, 8), self.app.theme)):
            self._look, self._settled, self._pieces = look, (0, 0), {}
            self._render_tail()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._fit(width)
        return len(self._lines)

    def render_line(self, y: int) -> Strip:
        self._fit(self.size.width)
        line = self._lines[y] if y < len(self._lines) else Strip.blank(0)
        return line.apply_style(self.rich_style).adjust_cell_length(self.size.width, self.rich_style)
