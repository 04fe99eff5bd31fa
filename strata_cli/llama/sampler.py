"""llama.cpp's samplers, fed only the tokens that could be chosen."""

import ctypes
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.sampling import Sampling
from strata_cli.llama.context import Floats
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import llama

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_REPEAT_WINDOW = 64
_MOST_HEAPED = 512
_RANDOM_SEED = 0xFFFFFFFF  # llama.cpp reads this one as "pick a seed"


def top_tokens(logits: Floats, count: int) -> NDArray[np.intp]:
    """Ids that include the `count` best and few others, found without sorting the vocabulary."""
    columns = 1024
    if count * 4 > columns or logits.size < 2 * columns:
        return np.flatnonzero(logits >= np.partition(logits, -min(count, logits.size))[-min(count, logits.size)])
    # At least `count` tokens reach the count-th best of the columns' peaks.
    peaks = logits[: logits.size // columns * columns].reshape(-1, columns).max(axis=0)
    return np.flatnonzero(logits >= np.partition(peaks, -count)[-count])


class Sampler:
    """For one sequence. `sampling` has every value filled in."""

    def __init__(
        self,
        sampling: Sampling,
        vocabulary_size: int,
        prompt: Sequence[int],
        bias: Mapping[int, float],
        kernels: Kernels | None,
    ) -> None:
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        self._kernels = kernels
        # Made once: after a step has swept the caches, every call into numpy or ctypes costs tens of microseconds.
        self._candidates = np.empty(vocabulary_size, _CANDIDATE)
        self._address = self._candidates.ctypes.data
        self._pointer = ctypes.cast(self._address, llama.llama_token_data_p)
        self._array = llama.llama_token_data_array()
        self._array_pointer = ctypes.pointer(self._array)
        self._greedy = not sampling.temperature
        self._top_k = 1 if self._greedy else sampling.top_k or vocabulary_size
        self._biased = np.fromiter(bias.keys(), np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._penalized: set[int] | None = None
        self._add_penalties(sampling, vocabulary_size, prompt)
        seed = secrets.randbits(31) if sampling.seed is None else sampling.seed % _RANDOM_SEED
        self._add(llama.llama_sampler_init_top_k(min(self._top_k, vocabulary_size)))
        self._add(llama.llama_sampler_init_top_p(sampling.top_p, 1))
        self._add(llama.llama_sampler_init_min_p(sampling.min_p, 1))
        self._add(llama.llama_sampler_init_temp(max(sampling.temperature or 1, 1e-6)))
        self._add(llama.llama_sampler_init_dist(seed))

    def _add(self, sampler: object) -> None:
        llama.llama_sampler_chain_add(self._chain, sampler)

    def _add_penalties(self, sampling: Sampling, size: int, prompt: Sequence[int]) -> None:
        if sampling.repeat_penalty != 1:
            self._penalized = set()
            self._add(llama.llama_sampler_init_penalties(size, _REPEAT_WINDOW, sampling.repeat_penalty, 0, 0))
            for token in prompt[-_REPEAT_WINDOW:]:
                if token >= 0:
                    self.accept(token)
        if sampling.frequency_penalty or sampling.presence_penalty:
            # As OpenAI defines them, these count the whole reply and not the prompt, so they join the chain after it.
            self._penalized = self._penalized or set()
            penalties = (sampling.frequency_penalty, sampling.presence_penalty)
            self._add(llama.llama_sampler_init_penalties(size, 2**17, 1, *penalties))

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)

    def accept(self, token: int) -> None:
        if self._penalized is not None:
            self._penalized.add(token)
            llama.llama_sampler_accept(self._chain, token)

    def sample(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        if self._biased.size:
            unbiased, logits = logits, logits.copy()
            logits[self._biased] += self._bias
            if allowed is not None and not np.isfinite(logits[allowed]).any():
                logits = unbiased  # a grammar outranks a ban
        if allowed is not None:
            logits = np.where(allowed, logits, -np.inf)
        if self._greedy and self._penalized is None:
            return int(logits.argmax())
        array = self._array
        if self._kernels and self._penalized is None and self._top_k <= _MOST_HEAPED:
            address = ctypes.addressof(ctypes.c_char.from_buffer(logits.data))  # far quicker than logits.ctypes
            array.size = self._kernels.best_candidates(address, logits.size, self._address, self._top_k)
        else:
            array.size = self._fill_candidates(logits)
        if not array.size:
            return int(logits.argmax())
        array.data, array.sorted = self._pointer, False  # a sampler may have pointed it at a buffer of its own
        llama.llama_sampler_apply(self._chain, self._array_pointer)
        return int(array.data[array.selected].id)

    def _fill_candidates(self, logits: Floats) -> int:
        # Penalties move only the tokens seen so far, so the winner is among those or close behind them.
        seen = self._penalized or ()
        ids = top_tokens(logits, self._top_k + len(seen))
        if seen:
            ids = np.union1d(ids, np.fromiter(seen, np.intp))
        ids = ids[np.isfinite(logits[ids])]
        self._candidates["id"][: ids.size], self._candidates["logit"][: ids.size] = ids, logits[ids]
        return ids.size
