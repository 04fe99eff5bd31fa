"""Drafts for one sequence: from its own past if that is promising, and else from the MTP head."""

from dataclasses import dataclass, field

from strata_cli.engine.speculative.lookup import PromptLookup
from strata_cli.engine.speculative.policy import DraftPolicy, Guess, head_guesses
from strata_cli.llama.draft_head import DraftHead

_LONGEST_BACKOFF = 16  # steps


@dataclass(frozen=True)
class Draft:
    guesses: list[Guess] = field(default_factory=list)
    length: int = 0  # of those that join the batch. The one after them is checked for free.

    @property
    def tokens(self) -> list[int]:
        return [token for token, _ in self.guesses[: self.length]]


class Drafter:
    def __init__(self, tokens: list[int], policy: DraftPolicy, head: DraftHead | None) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._lookup, self._policy, self._head = PromptLookup(tokens), policy, head
        self._backoff = 0  # steps until the head is asked again
        self._misses = 0

    def draft(self, slot: int, position: int, most: int) -> Draft:
        draft = Draft(*self._policy.choose(self._lookup.guesses(), most))
        self._backoff -= 1
        if not self._head or draft.length >= min(most, 2) or self._backoff > 0:
            return draft
        guesses = self._head.guesses(slot, position, self._tokens[-1])
        draft = Draft(*self._policy.choose(head_guesses(guesses), most))
        # Asking the head costs time, so it is asked less often while its guesses aren't worth drafting.
        self._misses = 0 if draft.length else self._misses + 1
        self._backoff = min(self._misses // 2, _LONGEST_BACKOFF)
        return draft
