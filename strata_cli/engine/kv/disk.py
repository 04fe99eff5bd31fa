"""Prefixes that are saved on disk, so that they outlast both RAM's budget and a restart."""

import logging
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.folders import data_folder
from strata_cli.base.text import format_size
from strata_cli.engine.kv import file_format
from strata_cli.engine.kv.file_format import DamagedFileError, SavedFile
from strata_cli.engine.kv.index import PrefixIndex
from strata_cli.engine.kv.prefix import Prefix, Tokens
from strata_cli.engine.kv.ram import Snapshot

log = logging.getLogger("strata")

_GIB = 2**30
_DEFAULT_SHARE, _LARGEST_DEFAULT = 0.1, 20 * _GIB  # of the disk that is free or already the cache's
_LEFT_FREE = _GIB
_MOST_FILES = 256
_HALF_LIFE = 6 * 3600  # seconds, after which a conversation is taken to be half as likely to come back
_ABANDONED_AFTER = 3600  # seconds without a write to an unfinished file


def cache_folder() -> Path:
    return data_folder() / "prefix-cache"


@dataclass(eq=False)
class Saved:
    path: Path
    prefix: Prefix  # without its checkpoints
    unwritten: Snapshot | None = None  # serves it until the file is whole
    lost: bool = False


@dataclass(frozen=True, order=True)
class _File:
    """Any model's. Its name is KEY-RANDOM-TOKENS.kv, where TOKENS would be read again without it."""

    worth: float
    size: int
    path: Path


def _list_files(folder: Path) -> Iterator[_File]:
    for path in folder.glob("*.kv"):
        with suppress(FileNotFoundError):  # another server shares the folder
            status, tokens = path.stat(), path.stem.rpartition("-")[2]
            cost = math.log2(1 + int(tokens)) if tokens.isdecimal() else 0
            yield _File(cost + status.st_mtime / _HALF_LIFE, status.st_size, path)


class DiskTier:
    """Files are written on a thread of its own. Nothing that goes wrong here fails a request."""

    def __init__(self, folder: Path, key: str, budget: int | None, *, rewinds: bool) -> None:
        """`key` stands for the model and the settings that the states depend on."""
        self._folder, self._key, self._budget = folder, key, budget
        self._index = PrefixIndex[Saved](rewinds=rewinds)
        self._entries: dict[Path, Saved] = {}
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._has_warned = False
        self.size = 0  # of every model's files
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict(0)
            self._scan()
        except OSError as error:
            log.warning("Can't use %s for saved conversations: %s", folder, error.strerror)

    def _scan(self) -> None:
        for path in self._folder.glob("*.partial"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    path.unlink()
        for path in self._folder.glob(f"{self._key}-*.kv"):
            with self._dropping_if_unreadable(path):
                file = SavedFile(path, self._key)
                self._add(Saved(path, file.prefix), file.checkpoints)

    def _add(self, saved: Saved, checkpoints: list[int]) -> None:
        self._entries[saved.path] = saved
        self._index.add(saved, saved.prefix.tokens, checkpoints)

    def _delete(self, path: Path) -> None:
        if saved := self._entries.get(path):
            saved.lost = True
        with suppress(OSError):
            path.unlink()

    def drop(self, path: Path, reason: object) -> None:
        log.warning("Dropped the saved conversation %s: %s", path, reason)
        self._delete(path)

    @contextmanager
    def _dropping_if_unreadable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # another server has evicted it, or the user has cleaned up
            self._delete(path)
        except (OSError, DamagedFileError) as error:
            self.drop(path, error)

    def _forget(self, saved: Saved) -> None:
        self._index.remove(saved)
        del self._entries[saved.path]

    def best(self, tokens: Tokens) -> tuple[int, Saved | None]:
        length, saved = self._index.best(tokens)
        while saved and saved.lost:
            self._forget(saved)
            length, saved = self._index.best(tokens)
        return length, saved

    def nearest(self, tokens: Tokens) -> tuple[int, Saved | None]:
        return self._index.nearest(tokens)

    def load(self, saved: Saved, length: int, spare_bytes: int) -> Snapshot | None:
        if snapshot := saved.unwritten:
            return snapshot
        with self._dropping_if_unreadable(saved.path):
            snapshot = SavedFile(saved.path, self._key).snapshot(length, spare_bytes)
            with suppress(OSError):
                os.utime(saved.path)
        return snapshot

    @property
    def backlog(self) -> int:
        self._writes = [write for write in self._writes if not write.done()]
        return len(self._writes)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all writes have ended."""
        return not wait(self._writes, seconds).not_done

    def could_hold(self, size: int) -> bool:
        try:
            limit = self._limit(self.size)
        except OSError:
            return True  # the write makes the folder again, or says why it can't
        if size > limit and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A conversation of %s is not saved: the disk cache has %s. Free some disk, or raise --disk-cache-gib.",
                format_size(size),
                format_size(max(0, int(limit))),
            )
        return size <= limit

    def save(self, snapshot: Snapshot) -> None:
        prefix = snapshot.prefix.copy()
        prefix.checkpoints = {}
        for saved in [saved for saved in self._entries.values() if saved.lost]:
            self._forget(saved)
        superseded = [saved for saved in self._entries.values() if _continues(prefix, saved.prefix)]
        shared, source = self.best(prefix.tokens)
        own = len(prefix.tokens) - (0 if source in superseded else shared)
        saved = Saved(self._folder / f"{self._key}-{secrets.token_hex(6)}-{own}.kv", prefix, snapshot)
        self._add(saved, list(snapshot.prefix.checkpoints))
        self._writes.append(self._writer.submit(self._write, saved, snapshot, [old.path for old in superseded]))

    def _write(self, saved: Saved, snapshot: Snapshot, superseded: list[Path]) -> None:
        partial = saved.path.with_suffix(".partial")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._evict(snapshot.size, superseded)
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file_format.write(file, self._key, snapshot)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(saved.path)
            for path in superseded:
                self._delete(path)
            self._evict(0)
        except OSError as error:
            saved.lost = True
            self._delete(partial)
            log.warning("Could not save a conversation of %s: %s", format_size(snapshot.size), error.strerror)
        finally:
            saved.unwritten = None

    def _limit(self, used: int) -> float:
        room = used + shutil.disk_usage(self._folder).free
        budget = min(room * _DEFAULT_SHARE, _LARGEST_DEFAULT) if self._budget is None else self._budget
        return min(budget, room - _LEFT_FREE)

    def _evict(self, needed: int, first: list[Path] | None = None) -> None:
        files = sorted(_list_files(self._folder), key=lambda file: (file.path not in (first or ()), file))
        self.size = sum(file.size for file in files)
        limit = self._limit(self.size)
        while files and (self.size + needed > limit or len(files) > _MOST_FILES):
            file = files.pop(0)
            self._delete(file.path)
            self.size -= file.size


def _continues(new: Prefix, old: Prefix) -> bool:
    length = min(old.settled, len(old.tokens))
    end = slice(max(0, length - 8), length)  # tells most apart without a copy of the whole
    return new.tokens[end] == old.tokens[end] and new.tokens[:length] == old.tokens[:length]
