"""The folder of packs. A pack appears in it whole, by one rename, or not at all."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file, patiently
from strata_cli.base.folders import data_folder
from strata_cli.base.ownership import delete_own, is_plain_file, is_plain_folder, lock_path, make_folder
from strata_cli.base.progress import Reporter
from strata_cli.base.text import format_size
from strata_cli.packs.digests import file_sha256
from strata_cli.packs.history import changing_history, read_history
from strata_cli.packs.leftovers import leftover_conversion
from strata_cli.packs.manifest import (
    MANIFEST_NAME,
    PROFILE_NAME,
    Manifest,
    NewerPackError,
    Pack,
    holds_pack,
    is_profile,
    read_pack,
)
from strata_cli.packs.tool_names import split_tool
from strata_cli.packs.work_folder import INVENTORY_NAME, WorkFolder, is_inventory, work_folders

_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,94}[a-z0-9])?")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise StrataError(
            f"{name!r} can't be a pack's name.\n"
            "Use up to 96 letters, digits, dots, dashes and underscores, with a letter or digit at each end."
        )
    return name.lower()


def _is_in_place_since_packing(pack: Pack, path: Path) -> bool:
    """`mv` and `cp -p` give a file an old modification time, but they can't keep its status change time old.

    Windows gives the time of creation in its place, which a move does keep. So nothing is known there.
    """
    if sys.platform == "win32":
        return False
    return path.stat().st_ctime_ns <= (pack.folder / MANIFEST_NAME).stat().st_mtime_ns


def _files_made_for(pack: Pack, reporter: Reporter) -> list[Path]:
    """The files in its folder that still hold what Strata wrote. The user may have put their own in one's place."""
    made = []
    for file in pack.manifest.files:
        path = pack.folder / file.path
        if path.name != file.path or not is_plain_file(path) or path.stat().st_size != file.size:
            continue
        is_surely_own = pack.is_untouched(file) and _is_in_place_since_packing(pack, path)
        if is_surely_own or file_sha256(path, reporter) == file.sha256:
            made.append(path)
    return made


def _own_hashes(manifest: Manifest) -> dict[str, str | None]:
    return {file.path: file.sha256 for file in manifest.files if not os.path.isabs(file.path)}


def name_from_title(title: str) -> str:
    """The name that a pack gets, unless it is taken."""
    return re.sub(r"[^a-z0-9._-]+", "-", title.lower())[:96].strip("._-") or "model"


def _names_of(manifest: Manifest) -> list[str]:
    """What means a pack besides its own name, as the history keeps it."""
    tool, _ = split_tool(manifest.source)
    names = [manifest.source, *manifest.tool_names, *(f"{tool}:{name}" for name in manifest.tool_names)]
    return [name.removesuffix(":latest") if tool else name for name in names]


def _amend(folder: Path, manifest: Manifest) -> None:
    """Saves a manifest whose files are as they were. It keeps its time, which `Pack.is_untouched` goes by."""
    packed = (folder / MANIFEST_NAME).stat()
    manifest.save(folder)
    os.utime(folder / MANIFEST_NAME, ns=(packed.st_atime_ns, packed.st_mtime_ns))


def _move(folder: Path, place: Path) -> Path:
    try:
        return patiently(lambda: folder.rename(place))
    except PermissionError:  # Windows won't move a folder whose files are open
        raise StrataError(
            f"Can't move {folder} to {place.name}.\nRun `strata stop`, close any chat that uses it, and try again."
        ) from None


def _delete_pack_file(path: Path, name: str) -> None:
    try:
        delete_file(path)
    except PermissionError as error:  # Windows won't delete a file that is open or mapped
        raise StrataError(
            f"{name} was not removed, since {path} is in use or protected: {error.strerror}.\n"
            "Run `strata stop`, close any chat that uses it, and try again."
        ) from None


class Store:
    def __init__(self) -> None:
        self._root = data_folder()
        self._packs = self._root / "packs"
        self.downloads = self._root / "downloads"

    def names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, (path.parent.name for path in self._packs.glob(f"*/{MANIFEST_NAME}"))))

    def has(self, name: str) -> bool:
        return name.lower() in self.names()

    def once_had(self, name: str) -> bool:
        """Whether this is, or ever was, a pack's name or source."""
        return read_history(self._root).knows(name)

    def get(self, name: str) -> Pack | None:
        return read_pack(self._packs / name.lower()) if self.has(name) else None

    def _folder_of(self, name: str) -> Path:
        if name.lower() not in self.names():
            raise StrataError(f"There is no pack called {name}.\n`strata models` lists them.")
        return self._packs / name.lower()

    def require(self, name: str) -> Pack:
        return read_pack(self._folder_of(name))

    def unfinished_downloads(self) -> list[str]:
        return [folder.path.name for folder in work_folders(self.downloads, "*--*")]

    def delete_unfinished(self, reporter: Reporter) -> dict[str, int]:
        """Deletes downloads and conversions that never became packs. Returns the bytes of each, by its folder."""
        with self._lock(reporter):
            deleted = {}
            for folder in (*work_folders(self.downloads, "*--*"), *work_folders(self._root, "staging*")):
                deleted[folder.path.name] = folder.clear()
            staging = self._root / "staging"
            if paths := leftover_conversion(staging):
                deleted[staging.name] = sum(path.stat().st_size for path in paths)
                for path in paths:
                    delete_file(path)
                with suppress(OSError):  # it holds other things too
                    staging.rmdir()
        return deleted

    def readable(self) -> list[Pack]:
        packs = []
        for name in self.names():
            with suppress(StrataError):  # one damaged pack must not block the others; `strata models` reports it
                packs.append(read_pack(self._packs / name))
        return packs

    def free_name(self, wish: str) -> str:
        name = name_from_title(wish)
        choices = (f"{name[:90]}-{number}" if number > 1 else name for number in count(1))
        return next(choice for choice in choices if not os.path.lexists(self._packs / choice))

    def last_used_name(self) -> str:
        if name := read_history(self._root).last_used_pack:
            return name
        path = self._root / "last-model"  # where earlier releases kept it
        with suppress(OSError):
            if is_plain_file(path):
                with path.open(encoding="utf-8", errors="replace") as file:
                    return file.readline(200).strip()
        return ""

    def remember(self, name: str) -> None:
        with suppress(OSError), changing_history(self._root) as history:  # a read-only store still serves models
            history.last_used_pack = name

    @contextmanager
    def _lock(self, reporter: Reporter) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path(self._root / "packs.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            reporter.notice("Waiting for another strata process to finish packing.")
            lock.acquire(poll_interval=0.2)
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def writing(self, reporter: Reporter) -> Iterator[WorkFolder]:
        """Makes this process the only writer, and yields an empty folder to build a pack in."""
        with self._lock(reporter):
            make_folder(self._packs)
            for abandoned in work_folders(self._root, "staging*"):
                abandoned.clear()
            staging = WorkFolder.near(self._root / "staging")
            try:
                yield staging
            finally:
                staging.clear()

    def publish(self, folder: WorkFolder, name: str, manifest: Manifest) -> Pack:
        """Turns a folder into a pack. Call it while `writing`."""
        with changing_history(self._root) as history:
            history.learn([name, *_names_of(manifest)])
        folder.claim([MANIFEST_NAME])
        manifest.save(folder.path)
        place = patiently(lambda: folder.path.rename(self._packs / name))
        delete_own(place / INVENTORY_NAME, is_inventory)
        return Pack(place, manifest)

    def replace(self, earlier: Pack, folder: WorkFolder, manifest: Manifest, reporter: Reporter) -> Pack:
        """Gives a pack's name to a newer one of its source. Call it while `writing`.

        Weights that the earlier pack holds may be the only copy, so it stays, under another name.
        """
        is_intact = all(earlier.is_untouched(file) for file in earlier.manifest.files if not os.path.isabs(file.path))
        manifest = manifest.model_copy(update={"renamed_from": earlier.manifest.renamed_from})
        had, has = _own_hashes(earlier.manifest), _own_hashes(manifest)
        added = has.keys() - had.keys()
        only_adds = had.items() <= has.items() and not any(os.path.lexists(earlier.folder / name) for name in added)
        if is_intact and only_adds:
            with changing_history(self._root) as history:
                history.learn(_names_of(manifest))
            for name in added:
                patiently(partial((folder.path / name).rename, earlier.folder / name))
            folder.clear()
            manifest.save(earlier.folder)
            return Pack(earlier.folder, manifest)
        old_name = self.free_name(f"{earlier.name[:86]}-old")
        place = _move(earlier.folder, self._packs / old_name)
        _amend(place, earlier.manifest.model_copy(update={"earlier_name": earlier.name, "renamed_from": ()}))
        pack = self.publish(folder, earlier.name, manifest)
        reporter.notice(
            f"The earlier pack ({format_size(earlier.size)}) is now {old_name}. "
            f"`strata models remove {old_name}` deletes it."
        )
        return pack

    def rename(self, name: str, new_name: str, reporter: Reporter) -> Pack:
        """The old name is then refused, as a removed pack's is."""
        place = self._packs / check_name(new_name)
        with self._lock(reporter):
            self._check_is_own(name, "renamed", "Rename the folder yourself.")
            pack = self.require(name)
            if os.path.lexists(place):
                raise StrataError(f"The name {place.name} is taken.\nChoose another.")
            with changing_history(self._root) as history:
                history.learn([pack.name, place.name])
            was_last_used = self.last_used_name() == pack.name
            # Before the move, so that chats and cached conversations can be traced to it wherever this is cut short.
            names = tuple(dict.fromkeys([*pack.manifest.renamed_from, pack.name]))
            _amend(pack.folder, pack.manifest.model_copy(update={"renamed_from": names}))
            _move(pack.folder, place)
            if was_last_used:
                self.remember(place.name)
        return read_pack(place)

    def _check_is_own(self, name: str, done: str, advice: str) -> None:
        folder = self._folder_of(name)
        if not (is_plain_folder(folder) and is_plain_file(folder / MANIFEST_NAME) and holds_pack(folder)):
            raise StrataError(
                f"Nothing was {done}: {folder} or its {MANIFEST_NAME} is a link, or is not Strata's.\n{advice}"
            )

    def remove(self, name: str, reporter: Reporter) -> list[Path]:
        """Deletes a pack's manifest and its own files. Returns anything else in its folder, which stays."""
        with self._lock(reporter):
            self._check_is_own(name, "removed", "Delete it yourself, if you don't need it.")
            folder = self._folder_of(name)
            try:
                pack = read_pack(folder)
                made, sources = _files_made_for(pack, reporter), _names_of(pack.manifest)
            except NewerPackError:  # deleting its manifest would leave weights that no Strata could remove
                raise
            except StrataError:
                made, sources = [], []
            with suppress(OSError), changing_history(self._root) as history:  # a full disk must not stop this
                history.learn([folder.name, *sources])
            for path in (*made, folder / MANIFEST_NAME):  # in this order, so that a failure can be tried again
                _delete_pack_file(path, folder.name)
            delete_own(folder / PROFILE_NAME, is_profile)
            delete_own(folder / INVENTORY_NAME, is_inventory)
            left = sorted(folder.iterdir())
            if not left:
                patiently(folder.rmdir)
        return left
