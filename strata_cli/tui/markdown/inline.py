"""The text of a paragraph, a heading or a table's cell."""

from markdown_it.token import Token
from rich.style import Style
from rich.text import Text

from strata_cli.base.text import printable
from strata_cli.tui.look import Look

_EMPHASES = {"em": Style(italic=True), "strong": Style(bold=True), "s": Style(strike=True)}


def _is_surely_emphasis(opening: Token, previous_character: str) -> bool:
    """False for `__init__` and `2*3*4`, whose marks are therefore shown."""
    if opening.markup.startswith("_"):
        return False
    # Chinese and Japanese have no spaces between words.
    return previous_character in " \t\n([\"'" or not previous_character.isascii()


def _destination(token: Token) -> str:
    address, title = token.attrs.get("href") or token.attrs.get("src", ""), token.attrs.get("title")
    return f' ({address} "{title}")' if title else f" ({address})"


class _Writer:
    def __init__(self, look: Look) -> None:
        self.text = Text()
        self._accent = look.accent
        self._previous_character = " "
        self._open: list[tuple[Style, str]] = []  # for each open span, its style and the text that will end it

    @property
    def _style(self) -> Style:
        return self._open[-1][0] if self._open else Style.null()

    def _write(self, text: str, style: Style | None = None) -> None:
        if text:
            self.text.append(printable(text), self._style + style)  # &#27; is an escape too
            self._previous_character = text[-1]

    def add(self, token: Token) -> None:
        if token.type == "link_open":
            ending = "" if token.markup == "autolink" else _destination(token)
            self._open.append((self._style + self._accent, ending))
        elif token.nesting > 0:
            mark = "" if _is_surely_emphasis(token, self._previous_character) else token.markup
            self._write(mark)
            self._open.append((self._style + _EMPHASES[token.tag], mark))
        elif token.nesting < 0:
            self._write(self._open.pop()[1])
        elif token.type == "image":
            self._write(f"[picture: {token.content}]{_destination(token)}", self._accent)
        elif token.type in ("softbreak", "hardbreak"):
            self._write("\n")
        else:
            self._write(token.content, self._accent if token.type == "code_inline" else None)


def inline_text(inline: Token, look: Look) -> Text:
    """A link's address follows its text, and so can't hide behind it."""
    writer = _Writer(look)
    for token in inline.children or ():
        writer.add(token)
    return writer.text
