"""Runs a fixed text through a context, to compare logits or to time steps."""

import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from strata_cli.llama.context import Chunk, Context, Floats
from strata_cli.llama.library import llama
from strata_cli.llama.paging.expert_tiers import ExpertTiers
from strata_cli.llama.vocabulary import Vocabulary

# Prose and code that a model can follow, since rounding matters more in text that it can't.
_TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in a book. "
    "In the winter of that year a storm cut the island off from the mainland for eleven days.\n\n"
    "def average(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\nWater boils at a lower temperature on a mountain, because"
)


class Probe:
    """Runs in slot 0. As a context manager, it empties that slot on exit."""

    def __init__(self, context: Context, tiers: ExpertTiers, vocabulary: Vocabulary) -> None:
        self._context, self._tiers = context, tiers
        self._text = cycle(vocabulary.encode(_TEXT))
        self._vocabulary_size = vocabulary.size
        self._random = np.random.default_rng(0)
        self.position = self._last_row = 0

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._context.truncate(0, 0)

    def room(self) -> int:
        """The tokens that the context can still take."""
        return int(llama.llama_n_ctx(self._context.handle)) - self.position

    def longest_batch(self) -> int:
        return min(int(llama.llama_n_batch(self._context.handle)), self.room())

    def _run(self, tokens: Sequence[int], outputs: int) -> float:
        start = time.perf_counter()
        try:
            self._context.decode([Chunk(0, self.position, tokens, outputs)])
            self._context.logits(len(tokens) - 1)  # which waits for the GPU
            seconds = time.perf_counter() - start
        finally:  # llama.cpp knows only that a step failed, and the kernels know why
            self._tiers.after_step()
        self.position, self._last_row = self.position + len(tokens), len(tokens) - 1
        return seconds

    def read(self, count: int) -> Floats:
        """The logits of the text's next tokens, from one batch."""
        self._run(list(islice(self._text, count)), count)
        return np.array([self._context.logits(index) for index in range(count)])

    def time_counting(self, count: int) -> float:
        """Times a batch of tokens whose ids count upwards. As in serving, only a draft window has logits for all."""
        tokens = [(self.position + offset) % self._vocabulary_size for offset in range(count)]
        return self._run(tokens, count if count <= 8 else 1)

    def time_step(self) -> float:
        """Samples a token after the last batch, and times the step that it takes."""
        logits = self._context.logits(self._last_row)
        best = np.argpartition(logits, -40)[-40:]
        return self._run([int(best[np.argmax(logits[best] + self._random.gumbel(size=40))])], 1)
