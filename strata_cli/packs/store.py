"""The folder of packs. A pack appears in it whole, by one rename, or not at all."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from strata_cli.base.errors import StrataError
from strata_cli.base.files import write_atomically
from strata_cli.base.folders import data_folder
from strata_cli.base.progress import Reporter
from strata_cli.packs.history import changing_history, read_history
from strata_cli.packs.manifest import MANIFEST_NAME, PROFILE_NAME, Manifest, Pack, read_pack

_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,94}[a-z0-9])?")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise StrataError(
            f"{name!r} can't be a pack's name.\n"
            "Use up to 96 letters, digits, dots, dashes and underscores, with a letter or digit at each end."
        )
    return name.lower()


class Store:
    def __init__(self) -> None:
        self._root = data_folder()
        self._packs = self._root / "packs"
        self._staging = self._root / "staging"
        self.downloads = self._root / "downloads"

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self._packs.glob(f"*/{MANIFEST_NAME}"))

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
        return sorted(path.name for path in self.downloads.glob("*--*"))

    def delete_downloads(self, reporter: Reporter) -> int:
        with self.writing(reporter):
            names = self.unfinished_downloads()
            for name in names:
                shutil.rmtree(self.downloads / name)
        return len(names)

    def readable(self) -> list[Pack]:
        packs = []
        for name in self.names():
            with suppress(StrataError):  # one damaged pack must not block the others; `strata models` reports it
                packs.append(read_pack(self._packs / name))
        return packs

    def free_name(self, wish: str) -> str:
        name = re.sub(r"[^a-z0-9._-]+", "-", wish.lower())[:96].strip("._-") or "model"
        choices = (f"{name}-{number}" if number > 1 else name for number in count(1))
        return next(choice for choice in choices if not (self._packs / choice).exists())

    def last_used_name(self) -> str:
        try:
            return (self._root / "last-model").read_text(encoding="utf-8", errors="replace").strip()
        except OSError:
            return ""

    def remember(self, name: str) -> None:
        with suppress(OSError):  # a read-only store still serves models
            write_atomically(self._root / "last-model", name + "\n")

    @contextmanager
    def writing(self, reporter: Reporter) -> Iterator[Path]:
        """Makes this process the only writer, and yields an empty folder to build a pack in."""
        self._packs.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._root / "packs.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            reporter.notice("Waiting for another strata process to finish packing.")
            lock.acquire(poll_interval=0.2)
        try:
            shutil.rmtree(self._staging, ignore_errors=True)  # what a killed writer left
            self._staging.mkdir()
            yield self._staging
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
            lock.release()

    def publish(self, folder: Path, name: str, manifest: Manifest) -> Pack:
        """Turns a folder into a pack. Call it while `writing`."""
        manifest.save(folder)
        folder.rename(self._packs / name)
        return Pack(self._packs / name, manifest)

    def remove(self, name: str, reporter: Reporter) -> list[Path]:
        """Deletes a pack's manifest and its own files. Returns anything else in its folder, which stays."""
        folder = self._folder_of(name)
        with self.writing(reporter):
            try:
                manifest = read_pack(folder).manifest
                own, sources = [folder / file.path for file in manifest.files], [manifest.source]
            except StrataError:
                own, sources = [], []
            with changing_history(self._root) as history:
                history.learn([folder.name, *sources])
            for path in (folder / MANIFEST_NAME, folder / PROFILE_NAME, *own):
                if path.parent == folder:
                    path.unlink(missing_ok=True)
            left = sorted(folder.iterdir())
            if not left:
                folder.rmdir()
        return left
