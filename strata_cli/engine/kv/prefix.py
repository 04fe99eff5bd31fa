"""Tokens that have been run through the model, and the places from which a next prompt can go on."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

from strata_cli.engine.kv.memory import State, size_of
from strata_cli.engine.kv.owner import Owner

Tokens: TypeAlias = "array[int]"
_Run = TypeVar("_Run", Tokens, str)

NOT_WORTH_KEEPING = 16  # tokens
_HALF_LIFE = 16  # requests, after which a conversation is taken to be half as likely to come back
_MOST_COUNTED_TURNS = 3


def pack_tokens(tokens: Iterable[int] = ()) -> Tokens:
    return array("q", tokens)


def common_prefix(left: _Run, right: _Run) -> int:
    """The length of the start that they share. A binary search over slices keeps the comparisons in C."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


@dataclass(eq=False)
class Prefix:
    tokens: Tokens = field(default_factory=pack_tokens)
    gaps: dict[int, int] = field(default_factory=dict)  # by a picture tile's end: its tokens less its positions
    checkpoints: dict[int, State] = field(default_factory=dict)  # by length, for a model that can't rewind
    branches: dict[int, float] = field(default_factory=dict)  # by length: how likely a prompt is to diverge there
    settled: int = 0  # the tokens that its conversation's next turn will repeat
    turns: int = 0  # times that its conversation has come back
    last_request: int = 0  # when it was last used, by the store's count of requests
    used_at: float = 0  # and by the clock
    owner: Owner = field(default_factory=Owner)
    slot: int = -1

    @property
    def position(self) -> int:
        return len(self.tokens) - sum(self.gaps.values())

    @property
    def checkpoint_bytes(self) -> int:
        return sum(map(size_of, self.checkpoints.values()))

    def copy(self) -> "Prefix":
        return replace(
            self,
            tokens=self.tokens[:],
            gaps=dict(self.gaps),
            checkpoints=dict(self.checkpoints),
            branches=dict(self.branches),
        )

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        self.gaps = {end: gap for end, gap in self.gaps.items() if end <= length}
        self.checkpoints = {end: state for end, state in self.checkpoints.items() if end <= length}

    def last_checkpoint(self, length: int) -> int:
        return max((end for end in self.checkpoints if end <= length), default=0)

    def is_continued_by(self, shared: int) -> bool:
        """Whether a prompt that shares this many tokens is this conversation's next turn, and so may replace it."""
        return shared > 0 and shared >= min(self.settled, len(self.tokens) - NOT_WORTH_KEEPING)

    def worth(self, tokens: float) -> float:
        """For eviction: the log of `tokens`, which would be read again, times the chance that it comes back."""
        returns = 1 + min(self.turns, _MOST_COUNTED_TURNS)
        return math.log2(max(tokens, 1) * returns) + self.last_request / _HALF_LIFE
