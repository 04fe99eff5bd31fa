"""A piece of markup, described once for reading, for writing and for grammars.

A layout is text that stands for itself, but for these:

    space, newline   written as they are, and read as any amount of blank space, or none
    ·                the same, but written as nothing
    ␣                one space
    «…»              written, but may be missing
    {name}, {key}…   a field. {word:json} is written as "json"
    ¦                what follows must be there, and is left for the next reader
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

NAME = re.compile(r"\w[^\s<>\[\]{}()\"'`|,\ud800]{0,255}")
KEY = re.compile(r'[^<>"\n/\ud800][^<>"\n\ud800]{0,255}')

_FIELDS = {
    "name": NAME.pattern,
    "recipient": NAME.pattern,  # a second mention of the name, which is not the one that counts
    "key": KEY.pattern,
    "id": r"[\w-]{0,64}",
    "type": r"\w{0,32}",
    "word": r"\w{0,32}",
}
_PARTS = re.compile(rf"\{{(?:{'|'.join(_FIELDS)})(?::\w+)?\}}|[ \n·]+|.", re.DOTALL)
_GAP = r"[ \t\r\n]{0,64}+"
LOOSE_GAP = r"[ \t\r\n]{0,20}"  # several in a row must still fit in a _GAP
_MORE = "\ud800"  # stands for the text that is yet to come. Decoding never gives a lone surrogate.


def escape(text: str) -> str:
    """As a regular expression in a grammar."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02X}", text)


@dataclass(frozen=True)
class Found:
    layout: "Layout"
    fields: dict[str, str]
    size: int


@dataclass(frozen=True)
class _Part:
    kind: str  # a field's name, "text", "gap", or one of « » ¦
    text: str = ""


def _part(text: str) -> _Part:
    if text[0] in " \n·":
        return _Part("gap", text.replace("·", ""))
    if len(text) > 1:
        return _Part(*text[1:-1].split(":"))
    return _Part(text) if text in "«»¦" else _Part("text", text.replace("␣", " "))


class Layout:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts

    def followed_by(self, other: "Layout") -> "Layout":
        return Layout([*self._parts, *other._parts])

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        def expression(part: _Part) -> str:
            if part.kind in ("name", "key", "type"):
                return f"(?P<{part.kind}>{_FIELDS[part.kind]})"
            marks = {"gap": _GAP, "«": "(?:", "»": ")?", "¦": "(?P<ahead>)"}
            return (marks | _FIELDS).get(part.kind) or re.escape(part.text)

        return re.compile("".join(map(expression, self._parts)))

    @cached_property
    def _unfinished(self) -> re.Pattern[str]:
        """Matches text and then _MORE if some part could take what comes next."""

        def expression(part: _Part) -> str:
            if part.kind in _FIELDS:
                return rf"(?:{_FIELDS[part.kind]}|){_MORE}?"
            marks = {"gap": f"{_GAP}{_MORE}?", "«": "(?:", "»": ")?", "¦": ""}
            return marks.get(part.kind, rf"(?:{re.escape(part.text)}|{_MORE}?\Z)")

        return re.compile("".join(map(expression, self._parts)) + r"\Z")

    def match(self, text: str) -> Found | None:
        if not (match := self._whole.match(text)):
            return None
        fields = match.groupdict("")
        return Found(self, fields, match.start("ahead") if "ahead" in fields else match.end())

    def find(self, text: str) -> int | None:
        return match.start() if (match := self._whole.search(text)) else None

    def find_all(self, text: str) -> dict[int, Found]:
        """Every match, keyed by where it starts."""
        matches = self._whole.finditer(text)
        return {match.start(): Found(self, match.groupdict(""), len(match[0])) for match in matches}

    def is_begun(self, text: str) -> bool:
        """Whether more text could still make or lengthen a match."""
        return bool(self._unfinished.match(text + _MORE))

    def first_chance(self, text: str) -> int:
        """Where a match starts or may yet start, or else the end."""
        whole, begun = self._whole.search(text), self._unfinished.search(text + _MORE)
        return min(len(text), *(match.start() for match in (whole, begun) if match))

    def write(self, **fields: str) -> str:
        return "".join(fields.get(part.kind, part.text) for part in self._parts)

    def exact(self, **fields: str) -> str:
        """A regular expression for the markup as it is written, give or take a line break."""
        known = {kind: escape(text) for kind, text in fields.items()} | {"id": "[0-9A-Za-z]{1,10}"}

        def expression(part: _Part) -> str:
            if part.kind == "gap" and "\n" in part.text:
                return rf"\n{{0,2}}[ ]{{0,{part.text.count(' ')}}}"
            return known.get(part.kind, escape(part.text))

        return "".join(map(expression, self._parts))

    def loose(self, names: Sequence[str] = ()) -> str:
        """A regular expression for all that is read as the markup, with one of these as its name."""
        word, key = "[0-9A-Za-z_]{0,32}", r'[^<>"\n\x2F][^<>"\n]{0,255}'
        known = {"gap": LOOSE_GAP, "«": "(?:", "»": ")?", "¦": "", "key": key, "type": word, "word": word}
        known |= {"id": "[0-9A-Za-z_-]{0,64}", "recipient": r"[0-9A-Za-z_][0-9A-Za-z_.:\x2F-]{0,255}"}
        known["name"] = f"(?:{'|'.join(map(escape, names))})"
        return "".join(known.get(part.kind, escape(part.text)) for part in self._parts)


@cache
def layout(text: str) -> Layout:
    return Layout([_part(part) for part in _PARTS.findall(text)])


@cache
def exactly(text: str) -> Layout:
    """A layout in which no character is special."""
    return Layout([_Part("text", character) for character in text])
