"""The prefix store: gives each sequence a slot that already holds as much of its prompt as can be had.

A finished conversation stays in its slot until the slot or its cells are needed. What is evicted, from there or from
RAM, is what would cost least to read again, weighed by how likely it is to be wanted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from strata_cli.engine.kv.checkpoints import MOST_CHECKPOINTS, SEEN_TO_DIVERGE, is_due, thin
from strata_cli.engine.kv.disk import DiskTier, Saved
from strata_cli.engine.kv.memory import Memory
from strata_cli.engine.kv.offload import DISK_SPEEDUP, RAM_SPEEDUP, Offloader
from strata_cli.engine.kv.prefix import NOT_WORTH_KEEPING, Prefix, Tokens, common_prefix
from strata_cli.engine.kv.ram import Snapshot
from strata_cli.engine.kv.slots import Slots
from strata_cli.engine.types.events import PrefixSource
from strata_cli.engine.types.request import Landmark

_LEAST_CUT = 256  # tokens, so that a growing sequence doesn't cut an idle one at every step
_MOST_SEEN_BRANCHES = 4


@dataclass(frozen=True)
class PrefixMatch:
    """The best start for a prompt. It holds until the store next changes."""

    length: int = 0
    source: PrefixSource | None = None
    prefix: Prefix | None = None
    stored: Snapshot | Saved | None = None
    continues: bool = False  # the prompt is that prefix's next turn
    shared_cells: int = 0  # that a running sequence holds already
    copied_cells: int = 0  # that must be free for a moment

    @property
    def gain(self) -> float:
        """In tokens' time."""
        return self.length - self.copied_cells / (DISK_SPEEDUP if self.source is PrefixSource.DISK else RAM_SPEEDUP)


class PrefixStore:
    def __init__(self, memory: Memory, slots: int, capacity: int, ram_bytes: int, disk: DiskTier | None = None) -> None:
        self.capacity, self.slots = capacity, Slots(memory, slots)
        self.offloader = Offloader(self.slots, ram_bytes, disk)
        self.rewinds = memory.rewinds
        self.takes_checkpoints = not memory.rewinds and ram_bytes > 0
        self._memory, self._ram, self._disk = memory, self.offloader.ram, disk
        self._requests = 0

    @property
    def cells_used(self) -> int:
        return self.slots.cells.count()

    @property
    def cells_busy(self) -> int:
        return self.slots.cells.count(prefix.slot for prefix in self.slots.busy)

    def best_match(self, tokens: Tokens) -> PrefixMatch:
        matches = [
            PrefixMatch(),
            *(self._match_in_slot(prefix, shared) for shared, prefix in self.slots.matches(tokens)),
        ]
        matches.append(_match_in_stored(tokens, PrefixSource.RAM, *self._ram.index.best(tokens)))
        if self._disk:
            matches.append(_match_in_stored(tokens, PrefixSource.DISK, *self._disk.best(tokens)))
        fitting = (match for match in matches if match.copied_cells <= self.capacity)  # the context may have shrunk
        return max(fitting, key=lambda match: (match.gain, match.continues, match.shared_cells))

    def _match_in_slot(self, prefix: Prefix, shared: int) -> PrefixMatch:
        length = self.slots.resumable(prefix, shared)
        if not length:
            return PrefixMatch()
        continues = prefix in self.slots.idle and prefix.is_continued_by(shared)
        if not (continues or self._memory.shares_cells):
            return PrefixMatch(length, PrefixSource.SLOT, prefix, copied_cells=len(prefix.tokens))
        held = self.slots.cells.shared(prefix.slot, (busy.slot for busy in self.slots.busy))
        return PrefixMatch(length, PrefixSource.SLOT, prefix, continues=continues, shared_cells=min(length, held))

    def nearest(self, tokens: Tokens) -> tuple[int, int]:
        """Of the known prompt that is most like this one: the tokens that they share, and its own length."""
        found = [(shared, len(prefix.tokens)) for shared, prefix in self.slots.matches(tokens)]
        stored = [self._ram.index.nearest(tokens), *([self._disk.nearest(tokens)] if self._disk else [])]
        found += [(shared, len(entry.prefix.tokens)) for shared, entry in stored if entry]
        return max(found, default=(0, 0))

    def acquire(self, match: PrefixMatch) -> Prefix | None:
        """A slot must not be busy. None if what was offered turns out to be unreadable, and so is gone."""
        prefix = self._take(match)
        if prefix:
            self._requests += 1
            prefix.turns, prefix.used_at = (prefix.turns + 1) * match.continues, self._requests
            self.slots.busy.append(prefix)
        self.offloader.trim()
        return prefix

    def _take(self, match: PrefixMatch) -> Prefix | None:
        if match.stored:
            return self._bring_back(match.stored, match)
        if match.prefix:
            return self._branch(match.prefix, match)
        self._free_a_slot()
        return self.slots.open()

    def _branch(self, source: Prefix, match: PrefixMatch) -> Prefix:
        left_behind = len(source.tokens) - match.length
        if match.continues or (not self.slots.free and self._least_worth(source, left_behind) is source):
            if not match.continues:
                self.offloader.offload(source, min(left_behind, self.slots.own_cells(source)))
            self.slots.idle.remove(source)
            self.slots.rewind(source, match.length)
            return source
        if not self._memory.shares_cells:
            return self._restore(Snapshot(source.copy(), self._memory.save(source.slot)), match.length)
        if not self.slots.free:
            self._evict(self._least_worth(source, left_behind))
        return self.slots.fork(source, match.length)

    def _bring_back(self, stored: Snapshot | Saved, match: PrefixMatch) -> Prefix | None:
        if isinstance(stored, Snapshot):
            if match.continues:
                self._ram.remove(stored)
            return self._restore(stored, match.length)
        snapshot = self._disk.load(stored, match.length, self.offloader.budget) if self._disk else None
        prefix = self._restore(snapshot, match.length) if snapshot else None
        if self._disk and prefix and not prefix.tokens:
            self._disk.drop(stored.path, "llama.cpp refused it")
        return prefix

    def _restore(self, snapshot: Snapshot, length: int) -> Prefix:
        self._free_a_slot()
        return (
            self.slots.restore(snapshot, length) if self.make_room(len(snapshot.prefix.tokens)) else self.slots.open()
        )

    def _least_worth(self, source: Prefix | None = None, left_behind: int = 0) -> Prefix:
        """Of the idle slots. One that a new sequence branches from would lose only what that leaves behind."""

        def worth(prefix: Prefix) -> float:
            own = self.slots.own_cells(prefix)
            return prefix.worth(min(own, left_behind) if prefix is source else own)

        return min(self.slots.idle, key=worth)

    def _free_a_slot(self) -> None:
        if not self.slots.free:
            self._evict(self._least_worth())

    def _evict(self, prefix: Prefix, cells: int | None = None) -> None:
        """One that can't be offloaded gives up only its end, if that frees the `cells` that are wanted."""
        own, length = self.slots.own_cells(prefix), len(prefix.tokens)
        offloaded = self.offloader.offload(prefix, own)
        kept = 0 if offloaded or cells is None else self.slots.resumable(prefix, length - max(cells, _LEAST_CUT))
        if kept > length - own:
            self.slots.rewind(prefix, kept)
        else:
            self.slots.idle.remove(prefix)
            self.slots.vacate(prefix)

    def make_room(self, cells: int) -> bool:
        """Evicts idle slots until that many cells are free. False if running sequences hold too many."""
        if self.cells_used + cells <= self.capacity:
            return True
        while (lacking := self.cells_used + cells - self.capacity) > 0 and self.slots.idle:
            self._evict(self._least_worth(), lacking)
            self.offloader.trim()
        return lacking <= 0

    def expect(self, prefix: Prefix, landmarks: Sequence[Landmark], shared: int) -> None:
        """Notes where prompts may leave the one that is about to be read. An earlier one's landmarks lapse."""
        seen = [end for end, weight in prefix.branches.items() if weight == SEEN_TO_DIVERGE and end <= shared]
        prefix.branches = dict.fromkeys(seen[-_MOST_SEEN_BRANCHES:], SEEN_TO_DIVERGE)
        prefix.branches |= {mark.position: mark.weight for mark in sorted(landmarks) if mark.weight}
        prefix.settled = max(mark.position for mark in landmarks)

    def checkpoint(self, prefix: Prefix, start: int, *, planned: bool) -> None:
        """Call it after a step that began at `start`. It takes one if `planned`, and now and then besides."""
        length = len(prefix.tokens)
        if not self.takes_checkpoints or not (planned or is_due(prefix, start)):
            return
        if length and self._memory.state_size(prefix.slot, partial=True) <= self.offloader.budget:
            prefix.checkpoints[length] = self._memory.save(prefix.slot, partial=True)
            thin(prefix, MOST_CHECKPOINTS)
            self.offloader.trim()

    def release(self, prefix: Prefix) -> None:
        self.slots.busy.remove(prefix)
        if prefix.tokens:
            prefix.used_at = self._requests
            self.slots.idle.append(prefix)
        else:
            self.slots.vacate(prefix)


def _match_in_stored(tokens: Tokens, source: PrefixSource, length: int, stored: Snapshot | Saved | None) -> PrefixMatch:
    if not stored or length < NOT_WORTH_KEEPING:
        return PrefixMatch()
    continues = stored.prefix.is_continued_by(common_prefix(stored.prefix.tokens, tokens))
    return PrefixMatch(length, source, stored=stored, continues=continues, copied_cells=len(stored.prefix.tokens))
