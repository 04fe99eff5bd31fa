"""A folder that a pack is downloaded or built in. Its inventory names each file before Strata makes it.

So whatever a killed process has left can be deleted, and nothing else is.
"""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.files import delete_file
from strata_cli.base.ownership import (
    ForeignFileError,
    delete_own,
    first_usable,
    is_own,
    is_plain_file,
    is_plain_folder,
    json_starting_with,
    make_folder,
    write_own,
)
from strata_cli.packs.leftovers import leftover_download

FORMAT = 1
INVENTORY_NAME = "strata-inventory.json"
is_inventory = json_starting_with("format", "made_by_strata")


@dataclass(frozen=True)
class WorkFolder:
    path: Path

    @classmethod
    def near(cls, path: Path) -> "WorkFolder":
        """At `path`, or if something of the user's is there, at `path-2`, and so on. It is not made yet."""
        return cls(first_usable(path, lambda name: not os.path.lexists(name) or cls(name).is_own(), keep_suffix=False))

    def _has_inventory(self) -> bool:
        return is_plain_folder(self.path) and is_own(self.path / INVENTORY_NAME, is_inventory)

    def is_own(self) -> bool:
        return self._has_inventory() or bool(leftover_download(self.path))

    def _names(self) -> set[str]:
        if not self._has_inventory():
            return leftover_download(self.path)
        try:
            return set(json.loads((self.path / INVENTORY_NAME).read_bytes())["made_by_strata"])
        except (ValueError, TypeError):
            return set()

    def claim(self, names: Iterable[str]) -> None:
        """Makes the folder if need be, and records that Strata is about to write these files in it."""
        known, wanted = self._names(), set(names)
        for name in sorted(wanted - known):
            if os.path.lexists(self.path / name):
                raise ForeignFileError(self.path / name)
        make_folder(self.path.parent)
        make_folder(self.path)
        inventory = {"format": FORMAT, "made_by_strata": sorted(known | wanted)}
        write_own(self.path / INVENTORY_NAME, json.dumps(inventory) + "\n", is_inventory)

    def link_in(self, name: str, file: Path) -> None:
        """Gives the folder a file that is elsewhere on the disk, with no copy where the file system allows that."""
        self.claim([name])
        delete_file(self.path / name)
        try:
            (self.path / name).hardlink_to(file.resolve())
        except OSError:
            shutil.copyfile(file, self.path / name)

    def clear(self) -> int:
        """Deletes Strata's files, and the folder if that empties it. Returns their size in bytes."""
        if not self.is_own():
            return 0
        names, size = self._names(), 0
        for path in list(self.path.iterdir()):
            if path.name in names and (is_plain_file(path) or path.is_symlink()):  # Strata links to the Hub's cache
                size += path.lstat().st_size
                delete_file(path)
        delete_own(self.path / INVENTORY_NAME, is_inventory)
        with suppress(OSError):  # the user has put something in it
            self.path.rmdir()
        return size


def work_folders(parent: Path, pattern: str) -> list[WorkFolder]:
    return [folder for folder in map(WorkFolder, sorted(parent.glob(pattern))) if folder.is_own()]
