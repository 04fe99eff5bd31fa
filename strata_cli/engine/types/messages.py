"""What passes between the engine's client and its two processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from strata_cli.base.pictures import Picture
from strata_cli.engine.types.events import Event
from strata_cli.engine.types.request import Request


class Seam(Enum):
    """In a prompt, a place that no token may span. It keeps text that spells a special token from becoming one."""

    SEAM = "seam"


PromptPart = str | Picture | Seam | list[int]  # the last is tokens


@dataclass(frozen=True)
class Submit:
    requests: Sequence[tuple[int, Request]]


@dataclass(frozen=True)
class Cancel:
    numbers: frozenset[int]


@dataclass(frozen=True)
class Shutdown:
    pass


@dataclass(frozen=True)
class Leaving:
    """The process has seen the Shutdown, and is saving what it has."""


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Log:
    level: int
    text: str


@dataclass(frozen=True)
class Query:
    number: int
    question: Any  # Tokenize or Detokenize for the tokenizer; AskStatus, or a Picture for its tokens, for the model


@dataclass(frozen=True)
class Tokenize:
    parts: Sequence[str | Seam | list[int]]  # a picture comes as its tokens
    add_bos: bool
    offsets: Sequence[int] = ()


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    positions: list[int]  # the tokens before each offset


@dataclass(frozen=True)
class Detokenize:
    tokens: Sequence[int]
    in_pieces: bool = False  # each token's bytes, in place of their text


@dataclass(frozen=True)
class AskStatus:
    with_routing: bool


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    cells_used: int
    prefix_ram_bytes: int  # RAM of offloaded conversations and checkpoints
    saved_bytes: int  # of conversations on disk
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
