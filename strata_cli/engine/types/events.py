"""What a request produces: a stream of these, which always ends in one Finish."""

from dataclasses import dataclass
from enum import StrEnum

from strata_cli.base.expert_use import ExpertUse


class FinishReason(StrEnum):
    STOP_STRING = "stop_string"
    TOOL_CALLS = "tool_calls"
    BROKEN_CALL = "broken_call"  # the turn ended on a call that can't be trusted to be whole
    END_OF_TURN = "end_of_turn"
    MAX_TOKENS = "max_tokens"
    REPETITION = "repetition"
    CONTEXT_FULL = "context_full"
    CANCELLED = "cancelled"
    FAILED = "failed"


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""

    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Progress:
    """Tokens of a long prompt that have been read."""

    done: int
    total: int


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """More of the open call's arguments, as JSON text."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """The open call is whole. One that is cut off or malformed has no end."""


@dataclass(frozen=True)
class Candidate:
    piece: bytes
    logprob: float
    token: int = -1


@dataclass(frozen=True)
class Score:
    """A token's log-probability before any sampling option. The prompt's first token has none."""

    piece: bytes
    logprob: float | None
    top: tuple[Candidate, ...] = ()
    in_prompt: bool = False
    in_answer: bool = False  # neither reasoning nor an end token
    token: int = -1


class PrefixSource(StrEnum):
    SLOT = "kv"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True)
class Reuse:
    """Where a prompt's cached tokens came from. If a similar cached prompt was of little use, where they differ."""

    source: PrefixSource | None = None
    diverged_at: int | None = None  # the tokens before that place
    diverged_in: int | None = None  # the message, counted from 0


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    detail: str | None = None  # the stop string, the error, or what the caller gave when it stopped the reply
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    prompt_seconds: float = 0
    output_seconds: float = 0  # from the first output token to the last
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    experts: ExpertUse = ExpertUse()
    expert_hit_rate: float | None = None  # while writing, or else while reading the prompt
    refused: bool = False  # it failed through a fault of the request's own, and would again
    reuse: Reuse = Reuse()
    queue_seconds: float = 0  # from when the engine got it until it was admitted, or ended without that

    @property
    def tokens_per_second(self) -> float:
        return (self.output_tokens - 1) / self.output_seconds if self.output_seconds and self.output_tokens else 0


Content = Text | Reasoning | CallStart | CallArguments | CallEnd
Event = Started | Progress | Content | Score | Finish
