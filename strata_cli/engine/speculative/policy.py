"""Guesses at the next tokens, which the model then checks in one batch.

A guess is kept only if it is the very token that sampling then picks, so drafting can't change what is generated.
A guess is made only while its measured chance of being kept outweighs the measured cost of one more token in a batch.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

# A guess's kind says how much to trust it: the length of the match behind it, or the head's confidence.
Kind = tuple[str, int]
Guess = tuple[int, Kind]


def head_guesses(guesses: Iterable[tuple[int, float]]) -> Iterator[Guess]:
    for token, confidence in guesses:
        yield token, ("head", min(int(confidence * 8), 7))


class DraftPolicy:
    """What has been measured so far, over all requests."""

    _PRIOR_COST = 0.25
    _PRIOR_WEIGHT, _MEMORY = 4, 48  # in guesses

    def __init__(self, least_chance: float) -> None:
        self._least_chance = least_chance
        self._records: dict[Kind, tuple[float, int]] = {}
        self._plain_seconds: dict[int, float] = {}  # of a step with no drafts, by the number of sequences
        self._cost = self._PRIOR_COST  # of one drafted token, as a share of the time that a plain token takes

    def _record(self, kind: Kind) -> tuple[float, int]:
        source, level = kind
        prior = (level + 0.5) / 8 if source == "head" else min(0.92, 0.2 * level - 0.1)
        return self._records.get(kind, (prior, self._PRIOR_WEIGHT))

    def choose(self, guesses: Iterator[Guess], most: int) -> tuple[list[Guess], int]:
        """The guesses looked at, and how many of them to draft. The one after those is checked for free."""
        seen, chance, expected = [], 1.0, 1.0
        for drafted, guess in enumerate(islice(guesses, most)):
            seen.append(guess)
            own = self._record(guess[1])[0]
            chance *= own
            # One more must raise the tokens per unit of time, which earlier guesses have already raised.
            if own < self._least_chance or chance < 1.1 * self._cost * expected / (1 + self._cost * drafted):
                return seen, drafted
            expected += chance
        return seen, len(seen)

    def note_guess(self, kind: Kind, *, right: bool) -> None:
        rate, weight = self._record(kind)
        weight = min(weight + 1, self._MEMORY)
        self._records[kind] = (rate + (right - rate) / weight, weight)

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        plain = self._plain_seconds.get(sequences)
        if not drafted:
            self._plain_seconds[sequences] = seconds if plain is None else plain + (min(seconds, 2 * plain) - plain) / 8
            self._cost += (min(self._cost, self._PRIOR_COST) - self._cost) / 256  # so that it is tried again in time
        elif plain:
            cost = (seconds / plain - 1) * sequences / drafted
            self._cost += (min(max(cost, 0.02), 1.5) - self._cost) * min(drafted, 8) / 32
