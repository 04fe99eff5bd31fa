"""Files that go with a message."""

import re
from dataclasses import dataclass, field

from strata_cli.base.pictures import Picture
from strata_cli.base.text import encodable, format_size


def fenced(text: str, language: str = "") -> str:
    """In a Markdown fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


@dataclass(frozen=True)
class Attachment:
    name: str  # empty for piped text, and for a picture that version 1 of chats.sqlite held
    content: str | Picture
    tokens: int | None = field(default=None, compare=False)  # if the model has counted them

    @property
    def size(self) -> int:
        return len(self.content.data if isinstance(self.content, Picture) else self.content.encode())

    def describe(self) -> str:
        name = self.name or ("A picture" if isinstance(self.content, Picture) else "Piped text")
        tokens = "" if self.tokens is None else f", {self.tokens:,} tokens"
        return f"{name} ({format_size(self.size)}{tokens})"

    def as_sent(self) -> str | Picture:
        """A file's text goes under its name."""
        if isinstance(self.content, Picture) or not self.name:
            return self.content
        return f"{encodable(self.name)}:\n{fenced(self.content)}"
