"""Regular expressions that are built from data."""

import re
from collections.abc import Iterable


def longest_of(words: Iterable[str]) -> str:
    """A pattern that branches like a trie, so that a thousand words cost no more than a few."""
    tails: dict[str, set[str]] = {}
    for word in filter(None, words):
        tails.setdefault(word[0], set()).add(word[1:])
    branches = (re.escape(first) + _rest(rest) for first, rest in tails.items())
    return f"(?:{'|'.join(branches) or '(?!)'})"


def _rest(tails: set[str]) -> str:
    return re.escape(min(tails)) if len(tails) == 1 else longest_of(tails) + ("?" if "" in tails else "")
