"""Tells running engines what has been deleted.

A tombstone is an empty file whose name says what to forget. Engines look for new ones, so it also reaches an engine
that is suspended, or that is inside a program with no server.
"""

import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from strata_cli.base.folders import data_folder
from strata_cli.base.ownership import first_usable
from strata_cli.engine.kv.folder import LIFETIME, list_names

Kind = Literal["chat", "pack", "name", "all"]  # "name" is like "pack", but a pack of that name stays in use

_NAME = re.compile(r"v1-(chat|pack|name|all)-([0-9a-f]{16}|)-[0-9a-f]{16}\.deleted")


def tombstone_folder() -> Path:
    """If a file of the user's has the folder's name, a number is added to it."""
    folder = data_folder() / "prefix-cache-deletions"
    return first_usable(folder, lambda path: os.path.isdir(path) or not os.path.lexists(path))


@dataclass(frozen=True)
class Tombstone:
    kind: str
    tag: str
    name: str  # of its file

    def covers(self, pack: str | None, chat: str | None) -> bool:
        """Takes a conversation's tags. One from version 1 has none, and so might be the one that was deleted."""
        tag = chat if self.kind == "chat" else pack
        return self.kind == "all" or tag in (None, self.tag)

    def write(self) -> None:
        tombstone_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        (tombstone_folder() / self.name).touch(mode=0o600, exist_ok=False)


def new_tombstone(kind: Kind, tag: str = "") -> Tombstone:
    return Tombstone(kind, tag, f"v1-{kind}-{tag}-{secrets.token_hex(8)}.deleted")


def _parse(names: set[str]) -> list[Tombstone]:
    return [Tombstone(name[1], name[2], name.string) for name in map(_NAME.fullmatch, names) if name]


def delete_old_tombstones() -> None:
    """Those older than twice a conversation's lifetime: by then, what they cover has expired in every engine."""
    folder = tombstone_folder()
    for tombstone in _parse(set(list_names(folder))):
        with suppress(FileNotFoundError):
            status = (folder / tombstone.name).lstat()
            if not status.st_size and time.time() - status.st_mtime > 2 * LIFETIME:
                (folder / tombstone.name).unlink()


class TombstoneWatch:
    """Finds the tombstones that are new to one engine. Those from before it started cover nothing in its memory."""

    def __init__(self) -> None:
        self._folder = tombstone_folder()
        self._obeyed = self._names()

    def _names(self) -> set[str]:
        try:
            return set(list_names(self._folder))
        except OSError:  # a data folder that can't be read, where nothing of this engine's is saved either
            return set()

    def pending(self) -> list[Tombstone]:
        """Those not yet obeyed. Safe to call from any thread."""
        return _parse(self._names() - self._obeyed)

    def mark_obeyed(self, tombstone: Tombstone) -> None:
        self._obeyed.add(tombstone.name)
