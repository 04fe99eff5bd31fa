"""Finds the stored prefix that serves a prompt best, in time that barely depends on how many there are."""

from bisect import bisect_right, insort
from collections.abc import Container, Iterable
from operator import itemgetter
from typing import Generic, TypeVar

from strata_cli.engine.kv.prefix import Tokens, common_prefix

Entry = TypeVar("Entry")

_key = itemgetter(0)


class PrefixIndex(Generic[Entry]):
    """For each namespace, a sorted list of every run of tokens that an entry can go on from.

    Those that share most are neighbours.
    """

    def __init__(self, *, rewinds: bool) -> None:
        self._rewinds = rewinds
        self._namespaces: dict[str, list[tuple[Tokens, Entry]]] = {}

    def add(self, entry: Entry, namespace: str, tokens: Tokens, checkpoints: Iterable[int]) -> None:
        items = self._namespaces.setdefault(namespace, [])
        for length in {*checkpoints, len(tokens)}:
            insort(items, (tokens[:length], entry), key=_key)

    def remove(self, entries: Container[Entry]) -> None:
        for namespace, items in list(self._namespaces.items()):
            items[:] = [item for item in items if item[1] not in entries]
            if not items:
                del self._namespaces[namespace]

    def nearest(self, namespace: str, tokens: Tokens) -> tuple[int, Entry | None]:
        """The entry that shares the most tokens, and how many."""
        items = self._namespaces.get(namespace, [])
        place = bisect_right(items, tokens, key=_key)
        neighbours = items[max(0, place - 1) : place + 1]
        return max(((common_prefix(key, tokens), entry) for key, entry in neighbours), key=_key, default=(0, None))

    def best(self, namespace: str, tokens: Tokens) -> tuple[int, Entry | None]:
        """The entry from which the most tokens can be reused, and how many."""
        if self._rewinds:
            return self.nearest(namespace, tokens)
        items = self._namespaces.get(namespace, [])
        while place := bisect_right(items, tokens, key=_key):
            key, entry = items[place - 1]
            tokens = tokens[: common_prefix(key, tokens)]  # no longer key can be a prefix: it would sort in between
            if len(tokens) == len(key):
                return len(key), entry
        return 0, None
