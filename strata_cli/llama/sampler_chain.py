"""Builds the chain of llama.cpp's samplers that a request asks for."""

import ctypes
import secrets
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import dropwhile
from typing import Any

from strata_cli.base.sampling import Sampling, Stage
from strata_cli.llama.library import llama
from strata_cli.llama.vocabulary import Vocabulary

Handle = Any  # of one of llama.cpp's samplers

PENALIZING = (Stage.PENALTIES, Stage.DRY)  # these change only the logits of tokens that have been seen
_KEEPING_THE_BEST = (Stage.TOP_N_SIGMA, Stage.TOP_K, Stage.TOP_P, Stage.MIN_P)
_RANDOM_SEED = 0xFFFFFFFF  # llama.cpp reads this one as "pick a seed"
_REPLY_WINDOW = 2**17
_INFILL_CANDIDATES = 100  # its time is quadratic in their number: an hour a token for a whole vocabulary
_LEAST_DYNAMIC_TEMPERATURE = 1e-4  # nearer to 0, the logits overflow and the last candidate is taken
_LEAST_SHARE = 1e-30  # of the best token's odds
_MIROSTAT_SAMPLE = 100  # tokens from which version 1 estimates the distribution's shape


class _Prototype:
    """A sampler that is only ever cloned."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        weakref.finalize(self, llama.llama_sampler_free, handle)


class VocabularySamplers:
    """The samplers that read a model's vocabulary.

    DRY goes through all of it for each sequence breaker. So it is made on a thread, and kept for later requests.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._maker = ThreadPoolExecutor(1)
        self._kept = lru_cache(maxsize=8)(lambda *settings: self._maker.submit(self._make_dry, *settings))

    def _make_dry(self, multiplier: float, base: float, length: int, window: int, *breakers: str) -> _Prototype:
        texts = (ctypes.c_char_p * len(breakers))(*(text.encode() for text in breakers))
        settings = (multiplier, base, length, window)
        return _Prototype(llama.llama_sampler_init_dry(self._vocabulary.handle, *settings, texts, len(breakers)))

    def dry(self, sampling: Sampling) -> Future[_Prototype]:
        settings = sampling.dry_multiplier, sampling.dry_base, sampling.dry_allowed_length, sampling.dry_penalty_last_n
        return self._kept(*settings, *filter(None, sampling.dry_sequence_breakers))

    def infill(self) -> list[Handle]:
        """Empty for a model with no end token, on which it would abort."""
        if self._vocabulary.eos < 0:
            return []
        cut = llama.llama_sampler_init_top_k(_INFILL_CANDIDATES)
        return [cut, llama.llama_sampler_init_infill(self._vocabulary.handle)]


def _penalizes_repeats(sampling: Sampling) -> bool:
    return sampling.repeat_penalty != 1 and sampling.repeat_last_n > 0


def _stages_in_use(sampling: Sampling) -> list[Stage]:
    is_on = {
        Stage.PENALTIES: _penalizes_repeats(sampling) or sampling.frequency_penalty or sampling.presence_penalty,
        Stage.DRY: sampling.dry_multiplier and sampling.dry_penalty_last_n,
        Stage.TOP_N_SIGMA: sampling.top_n_sigma,
        Stage.TYPICAL_P: sampling.typical_p < 1,
        Stage.XTC: sampling.xtc_probability,
        Stage.ADAPTIVE_P: sampling.adaptive_target,
    }
    stages = [stage for stage in sampling.samplers if is_on.get(stage, True)]
    if sampling.mirostat:  # it takes the place of every stage that cuts tokens
        return [*(stage for stage in stages if stage in PENALIZING), Stage.TEMPERATURE]
    return stages


class ChainPlan:
    """The stages that can change the choice, in order. `sampling` has every value filled in."""

    def __init__(self, sampling: Sampling, vocabulary_size: int, made: VocabularySamplers | None) -> None:
        self._sampling, self._size, self._made = sampling, vocabulary_size, made
        self.stages = _stages_in_use(sampling)
        self._top_k = min(sampling.top_k or vocabulary_size, vocabulary_size)
        is_cold = not sampling.temperature and (sampling.mirostat > 0 or not sampling.dynatemp_range)
        self.is_greedy = is_cold and Stage.TEMPERATURE in self.stages
        if self.is_greedy:  # the best token that reaches the temperature is taken, whatever follows
            del self.stages[self.stages.index(Stage.TEMPERATURE) :]
            while self.stages and self.stages[-1] in _KEEPING_THE_BEST:
                self.stages.pop()
        self._dry = made.dry(sampling) if made and Stage.DRY in self.stages else None

    @property
    def is_ready(self) -> bool:
        """Whether `build` would return at once."""
        return self._dry is None or self._dry.done()

    @property
    def candidates(self) -> int:
        """How many of the best tokens, after the penalties, the other stages need to see."""
        others = list(dropwhile(PENALIZING.__contains__, self.stages))
        if not others:
            return 1 if self.is_greedy else self._size
        return self._top_k if others[0] is Stage.TOP_K else self._size

    def remembered(self, prompt: Sequence[int]) -> set[int]:
        """The prompt's tokens that a penalty may fall on."""
        repeats = Stage.PENALTIES in self.stages and _penalizes_repeats(self._sampling)
        windows = [
            self._sampling.repeat_last_n if repeats else 0,
            self._sampling.dry_penalty_last_n if self._dry else 0,
        ]
        return set(_last_tokens(prompt, max(windows)))

    def build(self, prompt: Sequence[int]) -> Handle:
        seed = secrets.randbits(31) if self._sampling.seed is None else self._sampling.seed % _RANDOM_SEED
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for sampler in (
            *(each for stage in self.stages for each in self._stage(stage, prompt, seed)),
            *self._end(seed),
        ):
            llama.llama_sampler_chain_add(chain, sampler)
        return chain

    def _stage(self, stage: Stage, prompt: Sequence[int], seed: int) -> list[Handle]:
        asked, keep = self._sampling, max(self._sampling.min_keep, 1)
        match stage:
            case Stage.PENALTIES:
                return self._penalties(prompt)
            case Stage.DRY:
                return self._cloned_dry(prompt)
            case Stage.TOP_N_SIGMA:
                return [llama.llama_sampler_init_top_n_sigma(asked.top_n_sigma)]
            case Stage.TOP_K:
                return [llama.llama_sampler_init_top_k(self._top_k)]
            case Stage.TYPICAL_P:  # a token with odds of 0 would make the entropy NaN, so those go first
                cut = llama.llama_sampler_init_min_p(_LEAST_SHARE, 1)
                return [cut, llama.llama_sampler_init_typical(asked.typical_p, keep)]
            case Stage.TOP_P:
                return [llama.llama_sampler_init_top_p(asked.top_p, keep)]
            case Stage.MIN_P:
                return [llama.llama_sampler_init_min_p(asked.min_p, keep)]
            case Stage.XTC:
                return [llama.llama_sampler_init_xtc(asked.xtc_probability, asked.xtc_threshold, keep, seed)]
            case Stage.TEMPERATURE:
                return self._temperature()
            case Stage.INFILL:
                return self._made.infill() if self._made else []
            case Stage.ADAPTIVE_P:  # it picks the token, so it goes at the end wherever it is listed
                return []

    def _temperature(self) -> list[Handle]:
        asked, centre = self._sampling, self._sampling.temperature or 0
        if asked.mirostat or not asked.dynatemp_range:
            return [llama.llama_sampler_init_temp(max(centre, 1e-6))]
        low, high = (max(centre + sign * asked.dynatemp_range, _LEAST_DYNAMIC_TEMPERATURE) for sign in (-1, 1))
        return [llama.llama_sampler_init_temp_ext((low + high) / 2, (high - low) / 2, asked.dynatemp_exponent)]

    def _end(self, seed: int) -> list[Handle]:
        """What picks the token."""
        asked = self._sampling
        if self.is_greedy:
            return [llama.llama_sampler_init_greedy()]
        if asked.mirostat == 1:
            settings = (asked.mirostat_tau, asked.mirostat_eta, _MIROSTAT_SAMPLE)
            return [llama.llama_sampler_init_mirostat(self._size, seed, *settings)]
        if asked.mirostat == 2:
            return [llama.llama_sampler_init_mirostat_v2(seed, asked.mirostat_tau, asked.mirostat_eta)]
        if Stage.ADAPTIVE_P in self.stages:
            return [llama.llama_sampler_init_adaptive_p(asked.adaptive_target, asked.adaptive_decay, seed)]
        return [llama.llama_sampler_init_dist(seed)]

    def _penalties(self, prompt: Sequence[int]) -> list[Handle]:
        asked, samplers = self._sampling, []
        if _penalizes_repeats(asked):
            sampler = llama.llama_sampler_init_penalties(self._size, asked.repeat_last_n, asked.repeat_penalty, 0, 0)
            samplers.append(_primed(sampler, _last_tokens(prompt, asked.repeat_last_n)))
        if asked.frequency_penalty or asked.presence_penalty:
            # As OpenAI defines them, these count the whole reply and not the prompt.
            penalties = (asked.frequency_penalty, asked.presence_penalty)
            samplers.append(llama.llama_sampler_init_penalties(self._size, _REPLY_WINDOW, 1, *penalties))
        return samplers

    def _cloned_dry(self, prompt: Sequence[int]) -> list[Handle]:
        assert self._dry, "DRY needs the vocabulary"
        sampler = llama.llama_sampler_clone(self._dry.result().handle)
        return [_primed(sampler, _last_tokens(prompt, self._sampling.dry_penalty_last_n))]


def _last_tokens(prompt: Sequence[int], window: int) -> list[int]:
    """Without the ids that stand for a picture."""
    return [token for token in prompt[max(len(prompt) - window, 0) :] if token >= 0]


def _primed(sampler: Handle, tokens: Sequence[int]) -> Handle:
    for token in tokens:
        llama.llama_sampler_accept(sampler, token)
    return sampler
