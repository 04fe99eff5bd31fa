"""Writing and deleting only what Strata made. STRATA_HOME may be a folder full of the user's own things.

A name doesn't prove who made a file. It is Strata's if it is a plain file, not a link, and starts as Strata writes it.
"""

import os
import re
import stat
from collections.abc import Callable
from itertools import count
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file, open_to_read, write_atomically

# Is given the first 4 KiB of a file, and says whether Strata wrote it.
Recogniser = Callable[[bytes], bool]

_START_BYTES = 4096


class ForeignFileError(StrataError):
    """Something of the user's is where Strata would write."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"Strata needs to write {self.path}, and won't replace what is there, since it didn't make it.\n"
            "Move that away, or set STRATA_HOME to another folder."
        )


def json_starting_with(*keys: str) -> Recogniser:
    """Recognises a JSON object by its first keys, in order. Only the last of them may hold a list or an object."""
    scalar = rb'(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)'
    names = [rb'\s*"%s"\s*:\s*' % re.escape(key.encode()) for key in keys]
    pattern = re.compile(rb"\s*\{" + (scalar + rb"\s*,").join(names))
    return lambda start: pattern.match(start) is not None


def is_plain_file(path: Path) -> bool:
    """False for a link, whatever it points to."""
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def is_plain_folder(path: Path) -> bool:
    """False for a link, and for a junction on Windows."""
    try:
        status = path.lstat()
    except OSError:
        return False
    is_junction = getattr(status, "st_reparse_tag", 0) == getattr(stat, "IO_REPARSE_TAG_MOUNT_POINT", None)
    return stat.S_ISDIR(status.st_mode) and not is_junction


def is_own(path: Path, recognise: Recogniser) -> bool:
    if not is_plain_file(path):
        return False
    try:
        with open_to_read(path) as file:
            return recognise(file.read(_START_BYTES))
    except OSError:
        return False


def write_own(path: Path, text: str, recognise: Recogniser, *, is_secret: bool = False) -> None:
    """Writes atomically, unless something that is not Strata's has the name."""
    if os.path.lexists(path) and not is_own(path, recognise):
        raise ForeignFileError(path)
    write_atomically(path, text, is_secret=is_secret)


def delete_own(path: Path, recognise: Recogniser) -> bool:
    """Returns whether the file was Strata's."""
    if not is_own(path, recognise):
        return False
    delete_file(path)
    return True


def make_folder(path: Path) -> None:
    """Accepts an existing folder or a link to one. Raises ForeignFileError if anything else has the name."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise ForeignFileError(path) from None


def first_usable(path: Path, is_usable: Callable[[Path], bool], *, keep_suffix: bool = True) -> Path:
    """The first of `a.json`, `a-2.json`, `a-3.json` and so on that `is_usable` accepts."""
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    names = (path.with_name(f"{stem}-{number}{suffix}") if number > 1 else path for number in count(1))
    return next(name for name in names if is_usable(name))


def own_path(path: Path, recognise: Recogniser) -> Path:
    """Where to read and write a file: `a.json`, or if the user has one of that name, `a-2.json`, and so on."""
    return first_usable(path, lambda name: is_own(name, recognise) or not os.path.lexists(name))


def lock_path(path: Path) -> Path:
    """As `own_path`, for a file to give to FileLock, which may empty or delete it. Strata's locks are empty."""

    def is_usable(name: Path) -> bool:
        try:
            status = name.lstat()  # not read, since Windows refuses that while it is locked
        except OSError:
            return True
        return stat.S_ISREG(status.st_mode) and status.st_size == 0

    return first_usable(path, is_usable)
