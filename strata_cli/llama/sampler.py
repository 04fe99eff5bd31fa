"""llama.cpp's samplers, fed only the tokens that could be chosen."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.sampling import Sampling, Stage
from strata_cli.llama.context import Floats
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import llama
from strata_cli.llama.sampler_chain import PENALIZING, ChainPlan, Handle, VocabularySamplers

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_MOST_HEAPED = 512


def top_tokens(logits: Floats, count: int) -> NDArray[np.intp]:
    """Ids that include the `count` best and few others, found without sorting the vocabulary."""
    columns = 1024
    if count * 4 > columns or logits.size < 2 * columns:
        return np.flatnonzero(logits >= np.partition(logits, -min(count, logits.size))[-min(count, logits.size)])
    # At least `count` tokens reach the count-th best of the columns' peaks.
    peaks = logits[: logits.size // columns * columns].reshape(-1, columns).max(axis=0)
    return np.flatnonzero(logits >= np.partition(peaks, -count)[-count])


class Sampler:
    """For one sequence. `sampling` has every value filled in, and its windows are within the context."""

    def __init__(
        self,
        sampling: Sampling,
        vocabulary_size: int,
        prompt: Sequence[int],
        kernels: Kernels | None,
        made: VocabularySamplers | None = None,
    ) -> None:
        self._plan, self._prompt, self._kernels = ChainPlan(sampling, vocabulary_size, made), prompt, kernels
        self._top_k = self._plan.candidates
        self._takes_the_best = self._plan.is_greedy and not self._plan.stages
        self._penalizes = any(stage in PENALIZING for stage in self._plan.stages)
        self._needs_history = self._penalizes or Stage.ADAPTIVE_P in self._plan.stages
        # Made once: after a step has swept the caches, every call into numpy or ctypes costs tens of microseconds.
        self._candidates = np.empty(vocabulary_size, _CANDIDATE)
        self._address = self._candidates.ctypes.data
        self._pointer = ctypes.cast(self._address, llama.llama_token_data_p)
        self._array = llama.llama_token_data_array()
        self._array_pointer = ctypes.pointer(self._array)
        self._own_bias = sampling.logit_bias
        self.bar(())

    @cached_property
    def _chain(self) -> Handle:
        """Made at the first token, since a penalty may read the whole prompt and a batch has up to 512 of them."""
        return self._plan.build(self._prompt)

    @cached_property
    def _seen(self) -> set[int]:
        return self._plan.remembered(self._prompt)

    @property
    def is_ready(self) -> bool:
        return self._plan.is_ready

    def bar(self, tokens: Iterable[int]) -> None:
        """From now on these can't be chosen, in place of any that were barred before."""
        bias = {**self._own_bias, **dict.fromkeys(tokens, -math.inf)}
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    def close(self) -> None:
        if chain := vars(self).pop("_chain", None):
            llama.llama_sampler_free(chain)

    def accept(self, token: int) -> None:
        if self._needs_history:
            self._seen.add(token)
            llama.llama_sampler_accept(self._chain, token)

    def sample(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        if self._biased.size:
            unbiased, logits = logits, logits.copy()
            logits[self._biased] += self._bias
            if allowed is not None and not np.isfinite(logits[allowed]).any():
                logits = unbiased  # a grammar outranks a ban
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        if self._takes_the_best:
            return int(logits.argmax())
        array = self._array
        if self._kernels and not self._penalizes and self._top_k <= _MOST_HEAPED:
            address = ctypes.addressof(ctypes.c_char.from_buffer(logits.data))  # far quicker than logits.ctypes
            array.size = self._kernels.best_candidates(address, logits.size, self._address, self._top_k)
        else:
            array.size = self._fill_candidates(logits)
        if not array.size:
            return int(logits.argmax())
        array.data, array.sorted = self._pointer, False  # a sampler may have pointed it at a buffer of its own
        llama.llama_sampler_apply(self._chain, self._array_pointer)
        token = int(array.data[array.selected].id)
        return token if logits[token] > -math.inf else int(logits.argmax())  # the infill stage may add a barred one

    def _fill_candidates(self, logits: Floats) -> int:
        # Penalties move only the tokens seen so far, so the winner is among those or close behind them.
        seen = self._seen if self._penalizes else ()
        ids = top_tokens(logits, self._top_k + len(seen))
        if seen:
            ids = np.union1d(ids, np.fromiter(seen, np.intp))
        ids = ids[np.isfinite(logits[ids])]
        self._candidates["id"][: ids.size], self._candidates["logit"][: ids.size] = ids, logits[ids]
        return ids.size
