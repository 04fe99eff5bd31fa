"""Who holds which slot of the KV cache, and what can be reused.

A finished conversation stays in its slot until the slot or its cells are needed. It is then parked in RAM, from
where the least recently used are dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from strata_cli.llama.context import Context, State

_MOST_CHECKPOINTS = 4
_MOST_PARKED = 256  # each is compared with every new prompt
_NOT_WORTH_KEEPING = 16  # tokens


def common_prefix(left: Sequence[int], right: Sequence[int]) -> int:
    """Of two lists. Halving keeps the comparisons in C."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


@dataclass(eq=False)
class Track:
    """The tokens that have been run through the model, in a slot or parked."""

    slot: int
    tokens: list[int] = field(default_factory=list)
    gaps: dict[int, int] = field(default_factory=dict)  # by a picture tile's end: its tokens less its positions
    checkpoints: dict[int, State] = field(default_factory=dict)  # by length, for a model that can't rewind
    parked: list[State] = field(default_factory=list)  # one for each context

    @property
    def position(self) -> int:
        return len(self.tokens) - sum(self.gaps.values())

    def cut(self, length: int) -> None:
        del self.tokens[length:]
        self.gaps = {end: gap for end, gap in self.gaps.items() if end <= length}
        self.checkpoints = {end: state for end, state in self.checkpoints.items() if end <= length}


class PrefixCache:
    def __init__(
        self, contexts: Sequence[Context], slots: int, capacity: int, ram_bytes: int, *, rewinds: bool
    ) -> None:
        """`contexts` are the model's, then any draft head's."""
        self._contexts, self._ram_bytes, self.rewinds = contexts, ram_bytes, rewinds
        self.capacity = capacity
        self._free = list(range(slots))[::-1]
        self._busy: list[Track] = []
        self._idle: list[Track] = []  # least recently used first, as is the next
        self._parked: list[Track] = []

    @property
    def cells_used(self) -> int:
        """An upper bound: slots that share a prefix share its cells."""
        return sum(len(track.tokens) for track in self._busy + self._idle)

    @property
    def ram_used(self) -> int:
        tracks = self._busy + self._idle + self._parked
        states = {id(state): state.size for track in tracks for state in (*track.parked, *track.checkpoints.values())}
        return sum(states.values())

    def _reusable(self, track: Track, tokens: list[int]) -> int:
        length = common_prefix(track.tokens, tokens)
        if self.rewinds or length == len(track.tokens):
            return length
        return max((end for end in track.checkpoints if end <= length), default=0)

    def acquire(self, tokens: list[int]) -> Track:
        """A slot that holds as much of the start of `tokens` as can be had. There must be one that is not busy."""
        offers = [(self._reusable(track, tokens), track) for track in (*self._idle[::-1], *self._busy, *self._parked)]
        length, best = max(offers, key=lambda offer: offer[0], default=(0, None))
        # Going on from a conversation's last turn replaces it. Branching off earlier leaves it for its owner.
        replaces = best is not None and 0 < length >= len(best.tokens) - max(_NOT_WORTH_KEEPING, length // 8)
        if best in self._idle and best and replaces:
            self._idle.remove(best)
            track = best
        else:
            if best in self._parked and best and replaces:
                self._parked.remove(best)
            track = self._copy(best, length) if best and length else Track(self._take_slot())
        self._busy.append(track)
        self._rewind(track, min(length, len(track.tokens)))
        self._trim()
        return track

    def _take_slot(self) -> int:
        if not self._free:
            self._park(self._idle[0])
        return self._free.pop()

    def _copy(self, source: Track, length: int) -> Track:
        def twin(slot: int) -> Track:
            return Track(slot, source.tokens.copy(), dict(source.gaps), dict(source.checkpoints))

        if not self._free and self._idle[0] is source:  # its slot is the one to go, so park a copy and keep the cells
            self._idle.remove(source)
            self._keep(source)
            return twin(source.slot)
        track = twin(self._take_slot())
        if self.rewinds and not source.parked:
            for context in self._contexts:
                context.share(source.slot, track.slot)
            return track
        # A recurrent state that is shared can't roll a draft back, so it is copied.
        if length < _NOT_WORTH_KEEPING:
            return Track(track.slot)
        states = source.parked or [context.save(source.slot) for context in self._contexts]
        fits = self.make_room(len(source.tokens))
        if not (fits and all(c.restore(track.slot, state) for c, state in zip(self._contexts, states, strict=True))):
            self._rewind(track, 0)
        return track

    def _rewind(self, track: Track, length: int) -> None:
        checkpoint = track.checkpoints.get(length) if length < len(track.tokens) else None
        if checkpoint is not None and not self._contexts[0].restore(track.slot, checkpoint, partial=True):
            length = 0
        self.roll_back(track, length)

    def roll_back(self, track: Track, length: int) -> None:
        """Drops the tokens from `length` on; or all of them, if a recurrent state can't go back."""
        track.cut(length)
        if not all(context.truncate(track.slot, track.position) for context in self._contexts):
            self.roll_back(track, 0)

    def checkpoint(self, track: Track) -> None:
        if self._contexts[0].state_size(track.slot, partial=True) > self._ram_bytes:
            return
        track.checkpoints[len(track.tokens)] = self._contexts[0].save(track.slot, partial=True)
        if len(track.checkpoints) > _MOST_CHECKPOINTS:
            del track.checkpoints[sorted(track.checkpoints)[1]]  # the first, after the system prompt, is shared most
        self._trim()

    def release(self, track: Track) -> None:
        self._busy.remove(track)
        if track.tokens:
            self._idle.append(track)
        else:
            self._vacate(track.slot)

    def make_room(self, cells: int) -> bool:
        while self._idle and self.cells_used + cells > self.capacity:
            self._park(self._idle[0])
        self._trim()
        return self.cells_used + cells <= self.capacity

    def _vacate(self, slot: int) -> None:
        for context in self._contexts:
            context.truncate(slot, 0)
        self._free.append(slot)

    def _park(self, track: Track) -> None:
        self._idle.remove(track)
        self._keep(track)
        self._vacate(track.slot)

    def _keep(self, track: Track) -> None:
        size = sum(context.state_size(track.slot) for context in self._contexts)
        if len(track.tokens) > _NOT_WORTH_KEEPING and size <= self._ram_bytes:
            track.parked = [context.save(track.slot) for context in self._contexts]
            self._parked.append(track)

    def _trim(self) -> None:
        while self._parked and (len(self._parked) > _MOST_PARKED or self.ram_used > self._ram_bytes):
            del self._parked[0]
        for track in self._idle + self._busy:
            while track.checkpoints and self.ram_used > self._ram_bytes:
                del track.checkpoints[min(track.checkpoints)]
