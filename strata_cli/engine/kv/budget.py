"""How much of the disk the cache may take, and which files make way. Every model and server shares one budget."""

import math
import shutil
from collections.abc import Collection
from pathlib import Path

from strata_cli.engine.kv.folder import CacheFile, delete_stale_files, list_files

_GIB = 2**30
_DEFAULT_SHARE, _LARGEST_DEFAULT = 0.1, 20 * _GIB  # of the disk that is free or already the cache's
_LEFT_FREE = _GIB
_HALF_LIFE = 6 * 3600  # seconds, after which a conversation is taken to be half as likely to come back


def _worth(tokens: int, used_at: float) -> float:
    """The log of the tokens that would be read again without a file, times the chance that they are wanted."""
    return math.log2(1 + tokens) + used_at / _HALF_LIFE


class DiskBudget:
    def __init__(self, folder: Path, most_bytes: int | None) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self.used = 0  # bytes, unfinished files included, when they were last counted

    def limit(self) -> float:
        room = self.used + shutil.disk_usage(self._folder).free
        wanted = min(room * _DEFAULT_SHARE, _LARGEST_DEFAULT) if self._most_bytes is None else self._most_bytes
        return min(wanted, room - _LEFT_FREE)

    def _count(self) -> list[CacheFile]:
        """Updates `used`, and returns the finished files, which may be evicted, the least worth first."""
        delete_stale_files(self._folder)
        files = list(list_files(self._folder))
        self.used = sum(file.size for file in files)
        finished = (file for file in files if not file.is_unfinished)
        return sorted(finished, key=lambda file: _worth(file.tokens, file.used_at))

    def make_room(self, size: int, tokens: int, used_at: float, superseded: Collection[Path]) -> bool:
        """For a new file. If there can be no room for it, nothing is evicted.

        The files that it supersedes go first, and then those of least worth, up to one that is newer and worth more.
        """
        files, worth = self._count(), _worth(tokens, used_at)
        candidates = [file for file in files if file.path in superseded]
        for file in files:
            if file.path in superseded:
                continue
            if file.used_at > used_at and _worth(file.tokens, file.used_at) > worth:
                break
            candidates.append(file)
        most_used = self.limit() - size
        if self.used - sum(file.size for file in candidates) > most_used:
            return False
        return self._evict(candidates, most_used)

    def enforce(self, keeping: Path | None = None) -> None:
        """The budget may have been lowered, or another server may have written a file at the same time."""
        candidates = [file for file in self._count() if file.path != keeping]
        self._evict(candidates, self.limit())

    def _evict(self, candidates: list[CacheFile], most_used: float) -> bool:
        for file in candidates:
            if self.used <= most_used:
                break
            try:
                file.path.unlink(missing_ok=True)
            except PermissionError:  # Windows keeps a file that another server is reading
                continue
            self.used -= file.size
        return self.used <= most_used
