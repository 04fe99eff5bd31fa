"""Guesses at the next tokens, which the model then checks in one batch.

A guess is kept only if it is the very token that sampling then picks, so drafting can't change what is generated.
A guess is made only while its measured chance of being kept outweighs the measured cost of one more token in a batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import mul

# A guess's kind says how much to trust it: the length of the match behind it, or the head's confidence.
Kind = tuple[str, int]
Guess = tuple[int, Kind]


def head_guesses(guesses: Iterable[tuple[int, float]]) -> Iterator[Guess]:
    for token, confidence in guesses:
        yield token, ("head", min(int(confidence * 8), 7))


class DraftPolicy:
    """Decides how many guesses to draft, from the acceptance rates and step times of all requests so far."""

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

    def fit(self, lengths: Sequence[int]) -> list[int]:
        """How much of each sequence's draft joins the batch."""
        return list(lengths)

    def note_prefill(self) -> None:
        """Call it after a step that read a prompt, whose time says nothing about the cost of drafts."""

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


class WindowPolicy(DraftPolicy):
    """For a GPU, where a batch of a new size means a new graph, and two slow steps before that is replayed.

    So drafts come in few lengths, and the length changes only once another would have saved what the change costs.
    """

    _WINDOWS = (0, 1, 3, 7, 15, 23, 31, 47, 63)
    _SLOW_STEPS = 2
    _PRIOR_DELAY = 0.5

    def __init__(self, least_chance: float) -> None:
        super().__init__(least_chance)
        self._batch: tuple[int, int] | None = None  # the last step's sequences and drafted tokens
        self._repeats = 0  # of that batch
        # Times are in plain steps: what each slow step takes on top, and what each window would have saved of late.
        self._delays = [self._PRIOR_DELAY] * self._SLOW_STEPS
        self._savings = dict.fromkeys(self._WINDOWS, 0.0)
        self._speed = 1.0  # tokens expected in that time

    def _window_within(self, length: int) -> int:
        return max(window for window in self._WINDOWS if window <= length)

    def choose(self, guesses: Iterator[Guess], most: int) -> tuple[list[Guess], int]:
        seen, worthwhile = super().choose(guesses, most)
        sequences, drafted = self._batch or (1, self._window_within(worthwhile))
        held = self._window_within(drafted // sequences)
        seen += islice(guesses, max(min(held, most) - len(seen), 0))
        if not seen or held > len(seen):
            return seen, self._window_within(worthwhile)
        expected = list(accumulate(accumulate((self._record(kind)[0] for _, kind in seen), mul), initial=1.0))
        self._speed += (expected[held] / (1 + self._cost * held) - self._speed) / 16
        for window, saved in self._savings.items():
            gain = (expected[min(window, len(seen))] - expected[held]) / self._speed - self._cost * (window - held)
            self._savings[window] = max(saved + gain / sequences, 0)
        best = max((window for window in self._WINDOWS if window <= worthwhile), key=self._savings.__getitem__)
        return seen, best if self._savings[best] > sum(self._delays) else held

    def fit(self, lengths: Sequence[int]) -> list[int]:
        fitted = list(lengths)
        if len(set(fitted)) > 1:
            for _ in range(sum(fitted) - self._window_within(sum(fitted))):
                fitted[fitted.index(max(fitted))] -= 1
        return fitted

    def note_prefill(self) -> None:
        self._batch = None

    def note_step(self, sequences: int, drafted: int, seconds: float) -> None:
        self._repeats += 1
        if self._batch != (sequences, drafted):
            self._batch, self._repeats = (sequences, drafted), 0
            self._savings = dict.fromkeys(self._WINDOWS, 0.0)
        if self._repeats >= self._SLOW_STEPS:
            super().note_step(sequences, drafted, seconds)
        elif plain := self._plain_seconds.get(sequences):
            delay = seconds / plain - 1 - self._cost * drafted / sequences
            self._delays[self._repeats] += (min(max(delay, 0), 4) - self._delays[self._repeats]) / 8
