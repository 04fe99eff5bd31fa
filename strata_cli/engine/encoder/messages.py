"""What passes between a server and an encoder's process."""

from collections.abc import Sequence
from dataclasses import dataclass

Input = str | Sequence[int]  # a text, or its tokens


@dataclass(frozen=True)
class EncoderInfo:
    width: int  # of a vector. A reranker's is one score.
    most_texts: int  # in a batch


@dataclass(frozen=True)
class Frame:
    """Asks for a `Framed` for each input. With a query, they are documents to be scored against it."""

    inputs: Sequence[Input]
    query: str | None
    cut_to: int | None  # tokens. None leaves each whole.


@dataclass(frozen=True)
class Framed:
    tokens: Sequence[int]
    whole_length: int  # before any cut


@dataclass(frozen=True)
class Compute:
    """Asks for an array with a row for each text."""

    texts: Sequence[Sequence[int]]
    on_one_thread: bool
