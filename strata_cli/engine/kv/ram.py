"""Prefixes that have been offloaded from their slots to RAM."""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

from strata_cli.engine.kv.index import PrefixIndex
from strata_cli.engine.kv.memory import State, size_of
from strata_cli.engine.kv.prefix import Prefix


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A prefix with the whole state of its slot. Neither changes again."""

    prefix: Prefix
    state: State
    worth: float = 0

    @property
    def size(self) -> int:
        return size_of(self.state) + self.prefix.checkpoint_bytes


class RamTier:
    def __init__(self, *, rewinds: bool) -> None:
        self.index = PrefixIndex[Snapshot](rewinds=rewinds)
        self.snapshots: list[Snapshot] = []  # the least worth first
        self.size = 0

    def add(self, snapshot: Snapshot) -> None:
        insort(self.snapshots, snapshot, key=attrgetter("worth"))
        prefix = snapshot.prefix
        self.index.add(snapshot, prefix.owner.namespace, prefix.tokens, prefix.checkpoints)
        self.size += snapshot.size

    def remove(self, snapshot: Snapshot) -> None:
        if snapshot in self.snapshots:
            self.snapshots.remove(snapshot)
            self.index.remove({snapshot})
            self.size -= snapshot.size
