"""CommonMark with tables, changed wherever the standard would drop some of the text."""

import string

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_block.table import escapedSplit, getLine, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_DEEPEST_LEVEL = 24  # a quote takes one level, and a list two
_ESCAPED_MARKS = "*_`|#"


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Shows as a paragraph what is nested deeper than the limit. The parser's own limit would skip it."""
    return state.level >= _DEEPEST_LEVEL and paragraph(state, start, end, silent)


def _table_with_every_cell(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Where a row has more cells than the header, its last column takes the rest."""
    first_token = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    kept: list[Token] = []
    for token in state.tokens[first_token:]:
        if token.type == "inline":
            kept.append(token)
        elif token.type == "tr_close" and kept[-1].map:
            cells = escapedSplit(getLine(state, kept[-1].map[0]).strip().removeprefix("|"))
            kept[-1].content = "|".join(cells[len(kept) - 1 :]).removesuffix("|").strip()
            kept = []
    return True


def _literal_backslash(state: StateInline, silent: bool) -> bool:
    r"""Keeps the backslash in `C:\.cache`, `\\server` and `\(x\)`, where it was not meant as an escape."""
    if state.src[state.pos] != "\\":
        return False
    following = state.src[state.pos + 1 : min(state.pos + 2, state.posMax)]
    if following and following in _ESCAPED_MARKS:
        return False
    text = "\\" + following if following in string.punctuation else "\\"
    if not silent:
        state.pending += text
    state.pos += len(text)
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # With HTML and link definitions off, tags and footnotes show as they were written.
        super().__init__("commonmark", {"html": False, "maxNesting": 2 * _DEEPEST_LEVEL})
        self.enable(["table", "strikethrough"]).disable("reference")
        self.block.ruler.at("table", _table_with_every_cell, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "too_deep", _too_deep)
        self.inline.ruler.before("escape", "literal_backslash", _literal_backslash)

    def normalizeLink(self, url: str) -> str:
        """An address is only shown, so it is not encoded."""
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


parse = _Parser().parse


def code_blocks(text: str) -> list[str]:
    return [token.content for token in parse(text) if token.type in ("fence", "code_block")]
