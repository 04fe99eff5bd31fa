"""The files in the disk cache's folder, of every model.

The folder may be a link to one that holds other things. So a file counts as Strata's only if it is no link, has a name
that Strata gives, and starts as Strata's files do. Nothing else there is counted, read or deleted.
"""

import hashlib
import json
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.folders import data_folder

MAGIC = b"STRATAKV"
FINISHED, UNFINISHED = ".kv", ".partial"
LIFETIME = 7 * 24 * 3600  # seconds for which a conversation that nobody uses is kept
_ABANDONED_AFTER = 3600  # seconds without a write to an unfinished file

# The name says whose a file is, so that one that is cut short can be deleted with its chat. Version 1 didn't say.
_NAME = re.compile(
    r"(?P<key>[0-9a-f]{32})-"
    r"(?:(?P<pack>[0-9a-f]{16})-(?P<chat>[0-9a-f]{16})-(?P<writer>[0-9]{1,10})-)?"
    r"[0-9a-f]{12}-(?P<tokens>[0-9]{1,10})\.(?:kv|partial)"
)


def cache_folder() -> Path:
    return data_folder() / "prefix-cache"


def tag_of(*names: str) -> str:
    """Stands for names on disk: it doesn't show them, and is safe in a file's name."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def pack_tag(name: str) -> str:
    return tag_of(name.casefold())


def new_file_name(key: str, pack: str, chat: str, tokens: int) -> str:
    return f"{key}-{pack}-{chat}-{os.getpid()}-{secrets.token_hex(6)}-{tokens}{FINISHED}"


@dataclass(frozen=True)
class CacheFile:
    path: Path
    key: str  # of the model and its settings
    pack: str | None  # a tag, as is `chat`. These two and `writer` are None in version 1.
    chat: str | None
    writer: int | None  # the id of the process that wrote it
    tokens: int  # that would be read again without it
    size: int
    used_at: float  # its time of modification, which is set to when the conversation was last used

    @property
    def is_unfinished(self) -> bool:
        return self.path.suffix == UNFINISHED

    def is_stale(self) -> bool:
        """Whether nobody has used it for a week, or its writer stopped before it was whole."""
        age = time.time() - self.used_at
        if not self.is_unfinished:
            return age > LIFETIME
        import psutil  # only now, since every command looks for stale files

        return age > _ABANDONED_AFTER or (self.writer is not None and not psutil.pid_exists(self.writer))


def _starts_as_ours(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        start = file.read(len(MAGIC))
    is_just_begun = not start and path.suffix == UNFINISHED
    return start == MAGIC or is_just_begun


def list_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def describe_file(path: Path) -> CacheFile | None:
    """None unless it is one of Strata's."""
    name = _NAME.fullmatch(path.name)
    if not name:
        return None
    try:
        status = path.lstat()
        if not (stat.S_ISREG(status.st_mode) and _starts_as_ours(path)):
            return None
    except (FileNotFoundError, PermissionError):  # another server has just evicted it, or it is another user's
        return None
    writer = int(name["writer"]) if name["writer"] else None
    tokens = int(name["tokens"])
    return CacheFile(path, name["key"], name["pack"], name["chat"], writer, tokens, status.st_size, status.st_mtime)


def list_files(folder: Path) -> Iterator[CacheFile]:
    return filter(None, (describe_file(folder / name) for name in list_names(folder)))


def delete_stale_files(folder: Path) -> None:
    for file in list_files(folder):
        if file.is_stale():
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps an open file, until the next look
                file.path.unlink()
