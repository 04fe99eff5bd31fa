"""Checks that keep a client's schema or grammar from crashing llguidance, or from failing only in the engine."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_PATTERN_LENGTH = 4096

_TRIAL_BYTES = 12
_EXHAUSTED = re.compile("too many|fuel|max is", re.IGNORECASE)
_PLACE = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")


class _Depths:
    """Tarjan's strongly connected components. A walk may go all the way round one, so it counts as one long node."""

    def __init__(self, heights: Mapping[str, int], links: Mapping[str, Collection[str]], limit: int) -> None:
        self._heights, self._links, self._limit = heights, links, limit
        self._open: list[str] = []
        self._places: dict[str, int] = {}
        self.below: dict[str, int] = {}

    def visit(self, name: str, level: int = 0) -> int:
        """Returns the earliest open node that this one leads back to."""
        if level > self._limit:
            raise RecursionError
        place = earliest = self._places[name] = len(self._open)
        self._open.append(name)
        for other in self._links[name]:
            if other not in self.below:
                earliest = min(earliest, self._places[other] if other in self._places else self.visit(other, level + 1))
        if earliest == place:
            cycle, self._open[place:] = self._open[place:], []
            onward = max((self.below.get(other, 0) for each in cycle for other in self._links[each]), default=0)
            self.below |= dict.fromkeys(cycle, onward + sum(self._heights[each] for each in cycle))
        return earliest


def is_too_deep(start: str, heights: Mapping[str, int], links: Mapping[str, Collection[str]], limit: int) -> bool:
    """Whether references, followed in any order, can nest past `limit`.

    llguidance recurses on them with about 3 kB of stack for a level, and a stack overflow ends the whole process.
    """
    depths = _Depths(heights, links, limit)
    try:
        depths.visit(start)
    except RecursionError:
        return True
    return depths.below[start] > limit


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _exhaustion(matcher: "LLMatcher") -> str:
    """Follows a grammar for a few bytes. A dead end on this one path is no fault of the grammar's."""
    for _ in range(_TRIAL_BYTES):
        allowed = int.from_bytes(matcher.compute_bitmask()[:16], "little")  # of ASCII
        if matcher.is_stopped() or not allowed:
            break
        allowed = allowed >> 33 << 33 or allowed  # not blank space, if there is a choice
        matcher.consume_token((allowed & -allowed).bit_length() - 1)
    return matcher.get_error() if _EXHAUSTED.search(matcher.get_error()) else ""


def problem_of(lark: str) -> str:
    """Why llguidance can't start on a grammar, or nothing. One that explodes shows it only once it is followed."""
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    problem = matcher.get_error() or _exhaustion(matcher)
    lines = problem.splitlines() or [""]
    detail = next((line.removeprefix("error:") for line in lines[1:] if line.startswith("error:")), "")
    return _PLACE.sub("", lines[0])[:200] + detail[:200]
