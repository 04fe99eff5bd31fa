"""Proposes tokens from the sequence's own past."""

from collections.abc import Iterator

from strata_cli.engine.speculative.policy import Guess

_MOST_PLACES = 8
_LONGEST_MATCH = 32


class PromptLookup:
    """Guesses that a sequence goes on as it did the last time it ended in these tokens."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._places: dict[tuple[int, int], list[int]] = {}  # where the token after each pair has been
        self._indexed = 2
        self._resume = (0, 0)  # where the last copy was being made from, and to

    def _match_length(self, place: int) -> int:
        tokens, length = self._tokens, 0
        while length < min(place, _LONGEST_MATCH) and tokens[place - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def guesses(self) -> Iterator[Guess]:
        tokens, end = self._tokens, len(self._tokens)
        for place in range(self._indexed, end):
            self._places.setdefault((tokens[place - 2], tokens[place - 1]), []).append(place)
        self._indexed = max(2, end)
        # Try the place that was being copied as well, since a common pair has too many to try them all.
        resumed = self._resume[0] + end - self._resume[1]
        places = self._places.get((tokens[-2], tokens[-1]), [])[-_MOST_PLACES:] if end > 2 else []
        length, place = max(((self._match_length(p), p) for p in (*places, resumed) if p < end), default=(0, 0))
        if length < 2:
            return
        self._resume = (place, end)
        for ahead in range(end):
            token = tokens[place + ahead % (end - place)]  # past the end, a repeating pattern repeats again
            if token < 0:
                return
            yield token, ("lookup", min(length + ahead, _LONGEST_MATCH).bit_length())
