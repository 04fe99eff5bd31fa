"""Reading files as people save them, and writing them so that a crash leaves the old or the new, never a mix."""

import codecs
import os
import shutil
import tempfile
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.text import format_size


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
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
        with path.open("rb") as file:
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
