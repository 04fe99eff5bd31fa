"""What becomes of a prefix that loses its slot: it is copied to RAM or to disk, or dropped."""

from collections.abc import Iterator

from strata_cli.engine.kv.checkpoints import MOST_OFFLOADED_CHECKPOINTS, thin, weakest_checkpoint
from strata_cli.engine.kv.disk import DiskTier
from strata_cli.engine.kv.memory import size_of
from strata_cli.engine.kv.prefix import NOT_WORTH_KEEPING, Prefix
from strata_cli.engine.kv.ram import RamTier, Snapshot
from strata_cli.engine.kv.slots import Slots
from strata_cli.planning.machine import available_ram

RAM_SPEEDUP, DISK_SPEEDUP = 256, 64  # about how many tokens are copied in the time that one is computed
_MOST_IN_RAM = 256
_SHORTEST_ON_DISK = 256  # tokens, as are the next two
_LEAST_GAIN_ON_DISK = 64
_WORTH_SPILLING = 2048  # for a prompt that has never come back: an evaluation's thousands must not all be written
_MOST_UNWRITTEN = 2
_GROWTH_WORTH_SAVING = 1 / 8  # a file holds the whole conversation, so saving each turn would wear a drive out


class Offloader:
    def __init__(self, slots: Slots, ram_bytes: int, disk: DiskTier | None) -> None:
        """`ram_bytes` are for the snapshots and for the slots' checkpoints."""
        self._slots, self.budget, self.disk = slots, ram_bytes, disk
        self.ram = RamTier(rewinds=slots.memory.rewinds)

    @property
    def ram_used(self) -> int:
        prefixes = (*self._slots.busy, *self._slots.idle)
        states = {id(state): state for prefix in prefixes for state in tuple(prefix.checkpoints.values())}
        return self.ram.size + sum(map(size_of, states.values()))

    def snapshot(self, prefix: Prefix, most_bytes: float = float("inf"), worth: float = 0) -> Snapshot:
        copy, state = prefix.copy(), self._slots.memory.save(prefix.slot)
        thin(copy, MOST_OFFLOADED_CHECKPOINTS, most_bytes - size_of(state))
        return Snapshot(copy, state, worth)

    def offload(self, prefix: Prefix, own: int) -> bool:
        """Copies it to RAM or disk if that is worthwhile, and returns whether it did. `own` tokens are unshared."""
        if own <= max(NOT_WORTH_KEEPING, len(prefix.tokens) // RAM_SPEEDUP):
            return False
        size, worth = self._slots.memory.state_size(prefix.slot), prefix.worth(own)
        spare = self.budget - sum(kept.size for kept in self.ram.snapshots if kept.worth > worth)
        if size + min(map(size_of, prefix.checkpoints.values()), default=0) <= spare:
            self.ram.add(self.snapshot(prefix, spare, worth))
            return True
        if self.disk and _is_worth_spilling(self.disk, prefix, size) and _can_copy(size):
            self.disk.save(self.snapshot(prefix))
            return True
        return False

    def trim(self) -> None:
        """Brings RAM within its budget, by dropping whatever is least likely to save much reading."""
        while self.ram_used > self.budget or len(self.ram.snapshots) > _MOST_IN_RAM:
            holders = [prefix for prefix in (*self._slots.idle, *self._slots.busy) if prefix.checkpoints]
            weakest = min(holders, key=_worth_of_weakest, default=None) if self.ram_used > self.budget else None
            if weakest and not (self.ram.snapshots and self.ram.snapshots[0].worth < _worth_of_weakest(weakest)):
                thin(weakest, len(weakest.checkpoints) - 1)
            else:
                self._evict_from_ram(self.ram.snapshots[0])

    def _evict_from_ram(self, snapshot: Snapshot) -> None:
        self.ram.remove(snapshot)
        if self.disk and _is_worth_spilling(self.disk, snapshot.prefix, size_of(snapshot.state)):
            self.disk.save(snapshot)

    def save_to_disk(self, *, thorough: bool) -> Iterator[bool]:
        """Starts one write at each turn of the loop, the most worth first. Nothing may run in between."""
        if not self.disk:
            return
        share = 0 if thorough else _GROWTH_WORTH_SAVING
        for prefix in sorted(self._slots.idle, key=lambda prefix: -prefix.worth(len(prefix.tokens))):
            size = self._slots.memory.state_size(prefix.slot)
            if _is_unsaved(self.disk, prefix, share * len(prefix.tokens), size) and _can_copy(size):
                self.disk.save(self.snapshot(prefix))
                yield True
        for snapshot in reversed(self.ram.snapshots):
            if _is_unsaved(self.disk, snapshot.prefix, share * len(snapshot.prefix.tokens), size_of(snapshot.state)):
                self.disk.save(snapshot)
                yield True


def _can_copy(size: int) -> bool:
    """A state passes through RAM on its way to the disk, whatever the budget."""
    return size < available_ram()


def _is_unsaved(disk: DiskTier, prefix: Prefix, least_gain: float, state_size: int) -> bool:
    if len(prefix.tokens) < _SHORTEST_ON_DISK:
        return False
    gain = len(prefix.tokens) - disk.best(prefix.owner.namespace, prefix.tokens)[0]
    return gain >= max(least_gain, _LEAST_GAIN_ON_DISK) and disk.accepts(prefix, state_size)


def _is_worth_spilling(disk: DiskTier, prefix: Prefix, state_size: int) -> bool:
    least_gain = 0 if prefix.turns else _WORTH_SPILLING
    return disk.backlog < _MOST_UNWRITTEN and _is_unsaved(disk, prefix, least_gain, state_size)


def _worth_of_weakest(prefix: Prefix) -> float:
    return prefix.worth(weakest_checkpoint(prefix)[0])
