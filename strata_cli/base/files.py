"""Reading files as people save them, and writing them so that a crash leaves the old or the new, never a mix."""

import codecs
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from strata_cli.base.errors import StrataError
from strata_cli.base.text import format_size

Result = TypeVar("Result")

_OPEN_FILES_ARE_HELD = sys.platform == "win32"
_CHANGE_SECONDS = 3.0  # for a reader, a virus scanner or an indexer to close a file
_OPEN_SECONDS = 0.2  # for another process to finish replacing or deleting one
_RETRY_SECONDS = 0.01


def patiently(action: Callable[[], Result], seconds: float = _CHANGE_SECONDS) -> Result:
    """Runs something that renames, replaces or deletes a file or a folder, and on Windows tries again for a while.

    Windows refuses those while anyone has the file open, with the same error as for a lack of permission. If it stays
    open, as a loaded model's does, that PermissionError is raised in the end.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except PermissionError:
            if not _OPEN_FILES_ARE_HELD or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def replace_file(source: Path, target: Path) -> None:
    patiently(lambda: os.replace(source, target))


def delete_file(path: Path) -> None:
    """Does nothing if there is no such file."""
    patiently(lambda: path.unlink(missing_ok=True))


def open_to_read(path: Path) -> BinaryIO:
    """For a file that another process may be replacing. Windows refuses to open it in that moment."""
    return patiently(lambda: path.open("rb"), _OPEN_SECONDS)


def write_atomically(path: Path, text: str, *, is_secret: bool = False) -> None:
    """Only its owner can read the file. On Windows that holds for a secret, and others take their folder's access."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}."
    if is_secret and sys.platform == "win32":
        # Python makes a temporary folder private. A file that is made in it stays so when it is moved out.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=prefix, ignore_cleanup_errors=True) as private:
            write_atomically(made := Path(private, path.name), text)
            replace_file(made, path)
        return
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=prefix)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        replace_file(Path(temporary), path)
    except BaseException:
        delete_file(Path(temporary))
        raise


def decode_text(data: bytes, what: str) -> str:
    """Decodes UTF-8, or the UTF-16 that Windows tools write, without its byte order mark."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise StrataError(f"{what} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from None


def read_text(path: Path, limit: int) -> str:
    try:
        with open_to_read(path) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise StrataError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise StrataError(f"{path} is larger than the limit of {format_size(limit)}. Check that it is the right file.")
    return decode_text(data, str(path)).replace("\r\n", "\n")


def _nearest_existing(folder: Path) -> Path:
    return next(parent for parent in (folder, *folder.parents) if parent.exists())


def free_space(folder: Path) -> int:
    """Free bytes on the folder's drive. The folder need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder)).free


def require_space(folder: Path, needed: int, what: str) -> None:
    existing, free = _nearest_existing(folder), free_space(folder)
    if needed > free:
        raise StrataError(
            f"Not enough disk for {what}: it needs {format_size(needed)} and {existing} has {format_size(free)} free.\n"
            f"Free {format_size(needed - free)}, or set STRATA_HOME to a larger drive."
        )
