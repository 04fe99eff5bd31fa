"""Which tokens a grammar allows next, by llguidance."""

from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from strata_cli.base.errors import RequestError
from strata_cli.llama.vocabulary import Vocabulary


class Constraint:
    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():  # llguidance reports by state, and raises nothing
            raise RequestError(f"The schema can't be enforced: {self._matcher.get_error().splitlines()[0]}")

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary  # llguidance keeps a raw pointer into it

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._vocabulary.handle, eos_token=sorted(self._vocabulary.endings) or None)

    def compile(self, lark: str) -> Constraint:
        return Constraint(LLMatcher(self._tokenizer, lark, log_level=0), self._vocabulary.size)
