"""Tells whether a file is still the one that was opened, without reading it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileStamp:
    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # st_ctime, which changes even if a copy restores the modification time

    def has_changed(self) -> bool:
        """False for a file that was deleted, since what is mapped from it stays as it was."""
        try:
            return stamp_of(self.path) != self
        except OSError:
            return False


def stamp_of(path: Path) -> FileStamp:
    status = path.stat()
    return FileStamp(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
