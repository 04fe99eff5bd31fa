"""Which tokens a grammar allows next, by llguidance. A special token can stand for its spelling."""

from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from strata_cli.base.errors import RequestError
from strata_cli.llama.vocabulary import Vocabulary

_LOOK_AHEAD = 48  # bytes


class Constraint:
    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, vocabulary: Vocabulary, tags: frozenset[int]
    ) -> None:
        """`tags` are the special tokens of the model's format."""
        self._matcher, self._tokenizer, self._vocabulary, self._tags = matcher, tokenizer, vocabulary, tags
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():  # llguidance reports by state, and raises nothing
            raise RequestError(f"The schema can't be enforced: {self._matcher.get_error().splitlines()[0]}")

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def _valid(self, tokens: list[int]) -> list[int]:
        return tokens if self._matcher.validate_tokens(tokens) == len(tokens) else []

    def _steps(self, token: int) -> list[int]:
        """What the matcher takes for a token. Nothing if the token is not allowed."""
        if steps := self._valid([token]):
            return steps
        is_text = token in self._tags or token not in self._vocabulary.control
        if is_text and self._tokenizer.is_special_token(token):
            return self._valid(self._tokenizer.greedy_tokenize(self._vocabulary.decode([token])))
        return []

    def admits(self, token: int) -> bool:
        """Far cheaper than `allowed`."""
        return self._matcher.is_accepting() if token in self._vocabulary.endings else bool(self._steps(token))

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._mask(self._matcher)
        self._check()
        allowed[[tag for tag in self._tags if self.admits(tag)]] = True
        return allowed

    def _forced(self, trial: LLMatcher) -> bytes:
        """The start of what must come next. llguidance's own search for it has no bound, and may never end."""
        text = b""
        while len(text) < _LOOK_AHEAD and not (trial.is_accepting() or trial.is_error()):
            tokens = np.flatnonzero(self._mask(trial)).tolist()
            pieces = {self._vocabulary.piece(token): token for token in tokens} if len(tokens) < _LOOK_AHEAD else {}
            first = min(pieces, key=len, default=b"")
            if not first or not all(piece.startswith(first) for piece in pieces):
                break
            trial.consume_token(pieces[first])
            text += first
        return text

    def widened(self, token: int) -> int:
        """The token that the model would usually write for this one's text and whatever must follow it."""
        trial, piece = self._matcher.deep_copy(), self._vocabulary.piece(token)
        if token in self._vocabulary.endings or not trial.consume_tokens(self._steps(token)):
            return token
        text = (piece + self._forced(trial)).decode(errors="ignore")
        wider = next(iter(self._vocabulary.encode(text, continuing=True)), token)
        is_text = wider not in self._vocabulary.endings and self._vocabulary.piece(wider).startswith(piece)
        return wider if is_text and self.admits(wider) else token

    def accept(self, token: int) -> None:
        self._matcher.consume_tokens(self._steps(token) or [token])
        self._check()

    def after(self, text: str) -> "Constraint | None":
        """A copy that has taken a text, if the grammar allows it."""
        matcher, tokens = self._matcher.deep_copy(), self._tokenizer.greedy_tokenize(text)
        taken = matcher.try_consume_tokens(tokens) == len(tokens)
        return Constraint(matcher, self._tokenizer, self._vocabulary, self._tags) if taken else None


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary  # llguidance keeps a raw pointer into it
        self._tags_in = lru_cache(maxsize=4)(self._find_tags)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._vocabulary.handle, eos_token=sorted(self._vocabulary.endings) or None)

    def _find_tags(self, markup: str) -> frozenset[int]:
        tags = frozenset(token for text, token in self._vocabulary.special.items() if text and text in markup)
        return tags - self._vocabulary.endings

    def compile(self, lark: str, markup: str = "") -> Constraint:
        """`markup` spells the control tokens that the reply's parser reads."""
        # Masks are rare, since most tokens are only checked, so nothing is worked out ahead for them.
        limits = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        return Constraint(matcher, self._tokenizer, self._vocabulary, self._tags_in(markup))
