"""The prefix store: gives each sequence a slot that already holds as much of its prompt as can be had.

A finished conversation stays in its slot until the slot or its cells are needed. What is evicted, from there or from
RAM, is what would cost least to read again, weighed by how likely it is to be wanted.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strata_cli.engine.kv.checkpoints import MOST_CHECKPOINTS, SEEN_TO_DIVERGE, is_due, thin
from strata_cli.engine.kv.disk import DiskTier, Saved
from strata_cli.engine.kv.memory import Memory
from strata_cli.engine.kv.offload import DISK_SPEEDUP, RAM_SPEEDUP, Offloader
from strata_cli.engine.kv.owner import Owner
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
        """The time that it saves, in units of the time to compute a token."""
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

    @property
    def room_beside_busy(self) -> int:
        """The tokens that a batch could have if every idle slot were evicted."""
        return min(self.capacity - self.cells_busy, self.slots.window_room(self.slots.busy))

    @property
    def _free_window_cells(self) -> int:
        return self.slots.window_room((*self.slots.busy, *self.slots.idle))

    def best_match(self, owner: Owner, tokens: Tokens) -> PrefixMatch:
        in_slots = self.slots.matches(owner.namespace, tokens)
        matches = [PrefixMatch(), *(self._match_in_slot(owner, prefix, shared) for shared, prefix in in_slots)]
        matches.append(_match_in_stored(owner, tokens, PrefixSource.RAM, self._ram.index.best(owner.namespace, tokens)))
        if self._disk:
            matches.append(_match_in_stored(owner, tokens, PrefixSource.DISK, self._disk.best(owner.namespace, tokens)))
        fitting = (match for match in matches if match.copied_cells <= self.capacity)  # the context may have shrunk
        return max(fitting, key=lambda match: (match.gain, match.continues, match.shared_cells))

    def _match_in_slot(self, owner: Owner, prefix: Prefix, shared: int) -> PrefixMatch:
        length = self.slots.resumable(prefix, shared)
        if not length:
            return PrefixMatch()
        continues = prefix in self.slots.idle and _takes_over(owner, prefix, shared)
        if not (continues or self._memory.shares_cells):
            return PrefixMatch(length, PrefixSource.SLOT, prefix, copied_cells=len(prefix.tokens))
        held = self.slots.cells.shared(prefix.slot, (busy.slot for busy in self.slots.busy))
        return PrefixMatch(length, PrefixSource.SLOT, prefix, continues=continues, shared_cells=min(length, held))

    def nearest(self, owner: Owner, tokens: Tokens) -> tuple[int, int]:
        """Of the known prompt that is most like this one: the tokens that they share, and its own length."""
        namespace = owner.namespace
        found = [(shared, len(prefix.tokens)) for shared, prefix in self.slots.matches(namespace, tokens)]
        on_disk = self._disk.nearest(namespace, tokens) if self._disk else (0, None)
        for shared, entry in (self._ram.index.nearest(namespace, tokens), on_disk):
            if entry:
                found.append((shared, len(entry.prefix.tokens)))
        return max(found, default=(0, 0))

    def acquire(self, owner: Owner, match: PrefixMatch) -> Prefix | None:
        """Some slot must be free or idle. None if the match turns out to be unreadable, and so is gone."""
        prefix = self._take(match)
        if prefix:
            self._requests += 1
            prefix.owner, prefix.last_request = owner, self._requests
            prefix.turns = prefix.turns + 1 if match.continues else 0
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
        if match.continues:
            return self._take_over(source, match.length)
        left_behind = len(source.tokens) - match.length
        window_cells = self.slots.window_cells(match.length)
        while self.slots.idle and (not self.slots.free or self._free_window_cells < window_cells):
            victim = self._least_worth(source, left_behind)
            if victim is source:
                self.offloader.offload(source, min(left_behind, self.slots.own_cells(source)))
                return self._take_over(source, match.length)
            self._evict(victim)
        if not self._memory.shares_cells:
            return self._restore(Snapshot(source.copy(), self._memory.save(source.slot)), match.length)
        return self.slots.fork(source, match.length)

    def _take_over(self, source: Prefix, length: int) -> Prefix:
        self.slots.idle.remove(source)
        self.slots.rewind(source, length)
        return source

    def _bring_back(self, stored: Snapshot | Saved, match: PrefixMatch) -> Prefix | None:
        if isinstance(stored, Snapshot):
            if match.continues:
                self._ram.remove(stored)
            return self._restore(stored, match.length)
        snapshot = self._disk.load(stored, match.length, self.offloader.budget) if self._disk else None
        prefix = self._restore(snapshot, match.length) if snapshot else None
        if self._disk and prefix and not prefix.tokens:
            self._disk.drop(stored, "llama.cpp refused it")
        return prefix

    def _restore(self, snapshot: Snapshot, length: int) -> Prefix:
        self._free_a_slot()
        cells = len(snapshot.prefix.tokens)
        if not self.make_room(cells, self.slots.window_cells(cells)):
            return self.slots.open()
        return self.slots.restore(snapshot, length)

    def _least_worth(self, source: Prefix | None = None, left_behind: int = 0) -> Prefix:
        """The idle slot that costs least to evict. `source`, which a new sequence reuses, loses only `left_behind`."""

        def worth(prefix: Prefix) -> float:
            own = self.slots.own_cells(prefix)
            return prefix.worth(min(own, left_behind) if prefix is source else own)

        return min(self.slots.idle, key=worth)

    def _free_a_slot(self) -> None:
        if not self.slots.free:
            self._evict(self._least_worth())

    def _evict(self, prefix: Prefix, cells: int | None = None) -> None:
        """Offloads it and frees its slot. If it can't be offloaded and cutting its end frees `cells`, it is cut."""
        own, length = self.slots.own_cells(prefix), len(prefix.tokens)
        offloaded = self.offloader.offload(prefix, own)
        kept = 0 if offloaded or cells is None else self.slots.resumable(prefix, length - max(cells, _LEAST_CUT))
        if kept > length - own:
            self.slots.rewind(prefix, kept)
        else:
            self._vacate(prefix)

    def _vacate(self, idle: Prefix) -> None:
        self.slots.idle.remove(idle)
        self.slots.vacate(idle)

    def evict_one(self) -> bool:
        """Evicts the idle slot of least worth. False if there is none."""
        if not self.slots.idle:
            return False
        self._evict(self._least_worth())
        self.offloader.trim()
        return True

    def make_room(self, cells: int, window_cells: int | None = None) -> bool:
        """Evicts idle slots until that many cells are free. False if running sequences hold too many.

        A batch needs as many in the sliding window's cache too. For anything else, say how many.
        """
        while (lacking := self.cells_used + cells - self.capacity) > 0:
            if not self.slots.idle:
                return False
            self._evict(self._least_worth(), lacking)
            self.offloader.trim()
        while self._free_window_cells < (cells if window_cells is None else window_cells):
            if not self.evict_one():
                return False
        return True

    def expect(self, prefix: Prefix, landmarks: Sequence[Landmark], shared: int) -> None:
        """Records where later prompts may diverge from the one about to be read, in place of earlier landmarks."""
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
            prefix.last_request, prefix.used_at = self._requests, time.time()
            self.slots.idle.append(prefix)
            if self._disk:
                self._disk.note_use(prefix)
        else:
            self.slots.vacate(prefix)

    def discard(self, is_unwanted: Callable[[Prefix], bool]) -> None:
        """Drops prefixes from the idle slots and from RAM, without offloading them."""
        for prefix in [prefix for prefix in self.slots.idle if is_unwanted(prefix)]:
            self._vacate(prefix)
        for snapshot in [snapshot for snapshot in self._ram.snapshots if is_unwanted(snapshot.prefix)]:
            self._ram.remove(snapshot)

    def delete(self, is_deleted: Callable[[Owner], bool]) -> None:
        """Deletes these owners' prefixes from the idle slots, from RAM and from the disk."""
        self.discard(lambda prefix: is_deleted(prefix.owner))
        if self._disk:
            self._disk.delete(is_deleted)

    def wipe(self) -> None:
        """Discards all that is in memory, and zeroes the cells. No slot may be busy."""
        self.discard(lambda _: True)
        self._memory.wipe()


def _takes_over(owner: Owner, prefix: Prefix, shared: int) -> bool:
    """Whether a request replaces this prefix as its next turn. Both must agree on whether they may go to disk."""
    return owner.on_disk == prefix.owner.on_disk and prefix.is_continued_by(shared)


def _match_in_stored(
    owner: Owner, tokens: Tokens, source: PrefixSource, best: tuple[int, Snapshot | Saved | None]
) -> PrefixMatch:
    length, stored = best
    if not stored or length < NOT_WORTH_KEEPING:
        return PrefixMatch()
    continues = _takes_over(owner, stored.prefix, common_prefix(stored.prefix.tokens, tokens))
    return PrefixMatch(length, source, stored=stored, continues=continues, copied_cells=len(stored.prefix.tokens))
