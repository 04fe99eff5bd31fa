"""What passes between the supervisor and the model's process."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from strata_cli.base.pictures import Picture
from strata_cli.engine.types.events import Event
from strata_cli.engine.types.request import Request


class Seam(Enum):
    """In a prompt, a place that no token may span. It keeps text that spells a special token from becoming one."""

    SEAM = "seam"


PromptPart = str | Picture | Seam


@dataclass(frozen=True)
class Submit:
    requests: Sequence[tuple[int, Request]]


@dataclass(frozen=True)
class Cancel:
    numbers: frozenset[int]


@dataclass(frozen=True)
class Tokenize:
    number: int
    parts: Sequence[PromptPart]
    add_bos: bool


@dataclass(frozen=True)
class Detokenize:
    number: int
    tokens: Sequence[int]


@dataclass(frozen=True)
class AskStatus:
    number: int
    with_routing: bool


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    cells_used: int
    parked_bytes: int
    resident_bytes: int
    peak_bytes: int
    tokens_computed: int
    tokens_written: int
    tiers: dict[str, int]  # counters of the expert tiers, by name
    routing: list[list[int]] | None  # tokens routed to each expert, by layer


@dataclass(frozen=True)
class Loading:
    done: float


@dataclass(frozen=True)
class Answer:
    number: int
    value: object  # or the StrataError to raise


@dataclass(frozen=True)
class Events:
    by_request: list[tuple[int, list[Event]]]
