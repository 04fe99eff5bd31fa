"""What the prefix store asks of a model's KV cache, which is divided among numbered slots."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

State = tuple[NDArray[np.uint8], ...]  # a part for the model, and one for its draft head


def size_of(state: State) -> int:
    return sum(part.size for part in state)


class Window(Protocol):
    """The cache of a model's sliding-window layers. Slots never share its cells, so each holds a window of its own."""

    @property
    def tokens(self) -> int:
        """The window's length: the most tokens that one slot holds."""

    @property
    def capacity(self) -> int:
        """In cells, for all slots and a batch."""


class Memory(Protocol):
    """A partial state is only what can't be rewound: the recurrent state, or the sliding window."""

    rewinds: bool  # a slot can be cut back to any length, with no checkpoint
    shares_cells: bool

    @property
    def window(self) -> Window | None:
        """None if there is none, or if its cache has room for every slot and a batch."""

    def truncate(self, slot: int, position: int) -> bool:
        """Forgets from `position` on. False if a recurrent state can't go back that far."""

    def wipe(self) -> None:
        """Empties every slot, and zeroes the cells."""

    def share(self, source: int, target: int) -> None: ...
    def state_size(self, slot: int, *, partial: bool = False) -> int: ...
    def save(self, slot: int, *, partial: bool = False) -> State: ...
    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool: ...
