"""Prefixes that are saved on disk, so that they outlast both RAM's budget and a restart."""

import logging
import math
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from strata_cli.base.files import delete_file, replace_file
from strata_cli.base.text import format_size
from strata_cli.engine.kv import file_format
from strata_cli.engine.kv.budget import DiskBudget
from strata_cli.engine.kv.checkpoints import thin
from strata_cli.engine.kv.file_format import DamagedFileError, SavedFile
from strata_cli.engine.kv.folder import UNFINISHED, describe_file, list_files, new_file_name
from strata_cli.engine.kv.index import PrefixIndex
from strata_cli.engine.kv.memory import size_of
from strata_cli.engine.kv.owner import Owner
from strata_cli.engine.kv.prefix import Prefix, Tokens
from strata_cli.engine.kv.ram import Snapshot

log = logging.getLogger("strata")


@dataclass(eq=False)
class Saved:
    path: Path
    prefix: Prefix  # without its checkpoints
    unwritten: Snapshot | None = None  # read in place of the file until that has been written
    lost: bool = False

    def exists(self) -> bool:
        """Another server may have evicted the file, or the user may have cleaned up."""
        return not self.lost and (self.unwritten is not None or os.path.exists(self.path))


class DiskTier:
    """Files are written on a thread of its own. Nothing that goes wrong here fails a request."""

    def __init__(
        self, folder: Path, key: str, pack: str, budget: int | None, *, rewinds: bool, may_save: Callable[[Owner], bool]
    ) -> None:
        """`key` stands for the model and the settings that the states depend on, and `pack` is the pack's tag.

        `may_save` is asked before a save, and again on the writing thread, since the answer can change meanwhile.
        """
        self._folder, self._key, self._pack, self._may_save = folder, key, pack, may_save
        self._budget = DiskBudget(folder, budget)
        self._index = PrefixIndex[Saved](rewinds=rewinds)
        self._entries: list[Saved] = []
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._undeleted: set[Path] = set()
        self._has_warned = False
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._budget.enforce()
            self._scan()
        except OSError as error:
            log.warning("Can't use %s for saved conversations: %s", folder, error.strerror)

    @property
    def size(self) -> int:
        """Bytes in the cache's folder, for all models."""
        return self._budget.used

    def _scan(self) -> None:
        for found in list_files(self._folder):
            if found.key == self._key and not found.is_unfinished:
                saved = Saved(found.path, Prefix())
                with self._dropping_if_unreadable(saved):
                    file = SavedFile(found.path, self._key)
                    saved.prefix = file.prefix
                    self._add(saved, file.checkpoints)

    def _add(self, saved: Saved, checkpoints: list[int]) -> None:
        self._entries.append(saved)
        self._index.add(saved, saved.prefix.owner.namespace, saved.prefix.tokens, checkpoints)

    def drop(self, saved: Saved, reason: object) -> None:
        log.warning("Dropped the saved conversation %s: %s", saved.path, reason)
        self._delete(saved)

    def _delete(self, saved: Saved) -> None:
        saved.lost = True
        self._delete_or_postpone(saved.path)

    def _delete_or_postpone(self, path: Path) -> None:
        """Windows won't delete a file that is open or mapped, here or in another server, and a request can't wait."""
        self._undeleted.discard(path)
        with suppress(OSError):
            try:
                if describe_file(path):
                    path.unlink()
            except PermissionError:
                self._undeleted.add(path)

    def retry_deletions(self) -> None:
        for path in self._undeleted.copy():  # the writing thread adds to it
            self._delete_or_postpone(path)

    @contextmanager
    def _dropping_if_unreadable(self, saved: Saved) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            saved.lost = True
        except (OSError, DamagedFileError) as error:
            traceback.clear_frames(error.__traceback__)  # they hold the file's mapping, which would keep it on Windows
            self.drop(saved, error)

    def delete(self, is_deleted: Callable[[Owner], bool]) -> None:
        """Also stops any write of those conversations that is waiting or under way."""
        for saved in self._entries:
            if is_deleted(saved.prefix.owner):
                self._delete(saved)
        self.forget_missing()
        self._writes.append(self._writer.submit(self._recount))

    def _recount(self) -> None:
        with suppress(OSError):
            self._budget.enforce()

    def forget_missing(self) -> None:
        """Lets go of the tokens of conversations whose files have gone."""
        missing = {saved for saved in self._entries if not saved.exists()}
        if missing:
            self._entries = [saved for saved in self._entries if saved not in missing]
            self._index.remove(missing)

    def best(self, namespace: str, tokens: Tokens) -> tuple[int, Saved | None]:
        length, saved = self._index.best(namespace, tokens)
        while saved and not saved.exists():
            self.forget_missing()
            length, saved = self._index.best(namespace, tokens)
        return length, saved

    def nearest(self, namespace: str, tokens: Tokens) -> tuple[int, Saved | None]:
        return self._index.nearest(namespace, tokens)

    def load(self, saved: Saved, length: int, spare_bytes: int) -> Snapshot | None:
        if snapshot := saved.unwritten:
            return snapshot
        with self._dropping_if_unreadable(saved):
            snapshot = SavedFile(saved.path, self._key).snapshot(length, spare_bytes)
        return snapshot

    def note_use(self, prefix: Prefix) -> None:
        """Resets the expiry of this conversation's file, but not of a file that only shares its start."""
        saved = self.nearest(prefix.owner.namespace, prefix.tokens)[1]
        if saved and prefix.owner.on_disk and _continues(prefix, saved.prefix):
            saved.prefix.used_at = prefix.used_at
            with suppress(OSError):
                if describe_file(saved.path):
                    os.utime(saved.path, (prefix.used_at, prefix.used_at))

    @property
    def backlog(self) -> int:
        self._writes = [write for write in self._writes if not write.done()]
        return len(self._writes)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all writes have ended."""
        return not wait(self._writes, seconds).not_done

    def _room_for_states(self, prefix: Prefix) -> float:
        """The most bytes that this conversation's state and checkpoints could take, if it had the whole budget."""
        try:
            return self._budget.limit() - file_format.most_overhead(prefix)
        except OSError:
            return math.inf  # the write makes the folder again, or says why it can't

    def accepts(self, prefix: Prefix, state_size: int) -> bool:
        if not (prefix.owner.on_disk and self._may_save(prefix.owner)):
            return False
        room = self._room_for_states(prefix)
        if state_size > room and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A conversation of %s is not saved: the disk cache has %s. Free some disk, or raise --disk-cache-gib.",
                format_size(state_size),
                format_size(max(0, int(room))),
            )
        return state_size <= room

    def save(self, snapshot: Snapshot) -> None:
        """Queues the write. Ask `accepts` first. The checkpoints that don't fit the budget are left out."""
        fitting = snapshot.prefix.copy()
        thin(fitting, len(fitting.checkpoints), self._room_for_states(fitting) - size_of(snapshot.state))
        prefix = replace(fitting, checkpoints={})
        shared, source = self.best(prefix.owner.namespace, prefix.tokens)
        superseded = [saved for saved in self._entries if _continues(prefix, saved.prefix)]
        own = len(prefix.tokens) - (0 if source in superseded else shared)
        name = new_file_name(self._key, self._pack, prefix.owner.chat, own)
        saved = Saved(self._folder / name, prefix, Snapshot(fitting, snapshot.state))
        self._add(saved, list(fitting.checkpoints))
        self._writes.append(self._writer.submit(self._write, saved, own, superseded))

    def _is_wanted(self, saved: Saved) -> bool:
        # In this order: by the time that a deletion is no longer pending, it has marked what it covers as lost.
        return self._may_save(saved.prefix.owner) and not saved.lost

    def _write(self, saved: Saved, own_tokens: int, superseded: list[Saved]) -> None:
        snapshot = saved.unwritten
        assert snapshot
        size = snapshot.size + file_format.most_overhead(snapshot.prefix)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            replaced = {old.path for old in superseded}
            has_room = self._is_wanted(saved) and self._budget.make_room(
                size, own_tokens, saved.prefix.used_at, replaced
            )
            if has_room and self._write_file(saved, snapshot):
                for old in superseded:
                    self._delete(old)
                self._budget.enforce(keeping=saved.path)
            else:
                self._delete(saved)
        except OSError as error:
            if self._is_wanted(saved):  # or else a deletion has taken the file away
                log.warning("Could not save a conversation of %s: %s", format_size(size), error.strerror)
            self._delete(saved)
        finally:
            saved.unwritten = None

    def _write_file(self, saved: Saved, snapshot: Snapshot) -> bool:
        """False if it is no longer wanted. A deletion that comes after either check finds the file in the folder."""
        unfinished = saved.path.with_suffix(UNFINISHED)
        try:
            with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                if not self._is_wanted(saved):
                    return False
                file_format.write(file, self._key, snapshot)
                file.flush()
                os.fsync(file.fileno())
            replace_file(unfinished, saved.path)
        finally:
            delete_file(unfinished)
        os.utime(saved.path, (saved.prefix.used_at, saved.prefix.used_at))
        return self._is_wanted(saved)


def _continues(new: Prefix, old: Prefix) -> bool:
    if new.owner.namespace != old.owner.namespace:
        return False
    length = min(old.settled, len(old.tokens))
    end = slice(max(0, length - 8), length)  # tells most apart without a copy of the whole
    return new.tokens[end] == old.tokens[end] and new.tokens[:length] == old.tokens[:length]
