"""Reading primitives that wait for text."""

import json
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], None]

NOT_JSON: Any = object()


def parse_json(text: str | None) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text or "", parse_constant=refuse, strict=False)
    except (ValueError, RecursionError):
        return NOT_JSON


class Scanner:
    def __init__(self) -> None:
        self.pending = ""
        self.closed = False
        self._taken: list[str] | None = None

    def mark(self) -> None:
        """Starts keeping what is read, in case it turns out to be ordinary text."""
        self._taken = []

    def release(self) -> str:
        """What has been read since the mark."""
        taken, self._taken = "".join(self._taken or ()), None
        return taken

    def take(self, count: int) -> str:
        text, self.pending = self.pending[:count], self.pending[count:]
        if self._taken is not None:
            self._taken.append(text)
        return text

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while not self.pending and not self.closed:
            yield
        return self.pending[:1]

    def spaces(self) -> Step[str]:
        spaces = ""
        while (yield from self.peek()).isspace():
            spaces += self.take(len(self.pending) - len(self.pending.lstrip()))
        return spaces

    def match(self, *literals: str) -> Step[str | None]:
        """Reads whichever of the literals comes next, if any does."""
        while True:
            for literal in literals:
                if self.pending.startswith(literal):
                    return self.take(len(literal))
            if self.closed or not any(literal.startswith(self.pending) for literal in literals):
                return None
            yield

    def until(self, markers: Sequence[str], sink: Sink, *, keep_cut_marker: bool = True) -> Step[str | None]:
        """Passes text on up to the first marker, and reads that. None if the text ends first."""
        longest = max(map(len, markers), default=0)
        while True:
            text = self.pending
            found = [(start, -len(marker)) for marker in markers if (start := text.find(marker)) >= 0]
            if found:
                start, length = min(found)
                sink(self.take(start))
                return self.take(-length)
            tails = range(max(0, len(text) - longest + 1), len(text))
            sink(self.take(next((t for t in tails if any(m.startswith(text[t:]) for m in markers)), len(text))))
            if self.closed:
                rest = self.take(len(self.pending))
                sink(rest if keep_cut_marker else "")
                return None
            yield

    def word(self, most: int = 256) -> Step[str]:
        """A tool's or a parameter's name."""
        word = ""
        while len(word) < most and (character := (yield from self.peek())) and character not in "<>\n":
            word += self.take(1)
        return word

    def json_value(self, sink: Sink = lambda _: None) -> Step[str | None]:
        """Reads one string, object or array, without checking its insides. None if it breaks off."""
        if (yield from self.peek()) not in ('"', "{", "["):
            return None
        pieces, depth, quoted, escaped = [], 0, False, False
        while (yield from self.peek()):
            count, whole, broken = 0, False, False
            for character in self.pending:
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif broken := character == "<":
                    break
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                count += 1
                if whole := not quoted and depth == 0:
                    break
            pieces.append(self.take(count))
            sink(pieces[-1])
            if whole or broken:
                return "".join(pieces) if whole else None
        return None
