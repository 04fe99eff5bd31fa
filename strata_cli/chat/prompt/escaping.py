"""Keeps what users and tools wrote from being read as markup.

Before the template sees a text, a mark goes in after the first character of anything that spells a special token.
The template's own markup has none. Afterwards the marks become seams, which the tokenizer can't span.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from strata_cli.base.patterns import longest_of
from strata_cli.base.pictures import Picture
from strata_cli.engine.types.messages import PromptPart, Seam


def _private_mark() -> str:
    """Private-use characters, which no template trims or escapes. There are too many for a text to guess them."""
    return "".join(chr(0xF0000 + secrets.randbelow(0xFFFE)) for _ in range(6))


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        # Some vocabularies make special tokens of runs of spaces, which mean nothing but themselves.
        words = [word[:128] for word in spellings if len(word) > 1 and word.strip()]
        tails = {
            word[0]: [other[1:] for other in words if other[0] == word[0]] for word in {w[0]: w for w in words}.values()
        }
        self._pattern = re.compile(
            "|".join(f"{re.escape(c)}(?={longest_of(rest)})" for c, rest in tails.items()) or "(?!)"
        )
        self._seam, self._picture = _private_mark(), _private_mark()

    def guard(self, value: Any) -> Any:
        """Marks every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: match[0] + self._seam, value)
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        return [self.guard(item) for item in value] if isinstance(value, list) else value

    def parts(self, prompt: str, pictures: Sequence[Picture]) -> list[PromptPart]:
        parts: list[PromptPart] = []
        for index, stretch in enumerate(prompt.split(self._picture)):
            if index:
                number, _, stretch = stretch.partition(";")  # noqa: PLW2901
                parts.append(pictures[int(number)])
            for piece in stretch.split(self._seam):
                parts += [piece, Seam.SEAM]
            parts.pop()
        return parts

    def picture(self, number: int) -> str:
        """Stands for a picture in a text."""
        return f"{self._picture}{number};"
