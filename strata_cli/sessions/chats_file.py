"""chats.sqlite as a file: whose it is, opening it, and wiping what was deleted from it."""

import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.ownership import ForeignFileError, is_plain_file
from strata_cli.sessions.schema import VERSION, migrate, stored_version

_LOCK_SECONDS = 10

# The files that SQLite overwrites and deletes beside a database, and how each starts once it has a header.
_JOURNALS = {
    "-wal": bytes.fromhex("377f06"),
    "-journal": bytes.fromhex("d9d505"),
    "-shm": (3007000).to_bytes(4, sys.byteorder)[:3],
}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StrataError(
            f"Can't use the saved chats in {path}: {error}.\n"
            "Check the free disk space. If the file is damaged or is another program's, move it away to start afresh."
        ) from None


def _connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    # The authority is given as empty, so that a Windows share's name stays part of the path.
    address = "file://" + path.as_uri().removeprefix("file:").replace("///", "/", 1)
    return sqlite3.connect(f"{address}?mode={mode}", uri=True, timeout=_LOCK_SECONDS, isolation_level=None)


def _has_journals(path: Path) -> bool:
    """Whether SQLite's journals are beside the file. Raises ForeignFileError if a user's file has such a name."""
    found = False
    for suffix, header in _JOURNALS.items():
        journal = Path(f"{path.resolve()}{suffix}")
        if not is_plain_file(journal) and (journal.is_symlink() or journal.is_dir() or journal.is_fifo()):
            raise ForeignFileError(journal)
        with suppress(FileNotFoundError), journal.open("rb", buffering=0) as file:
            if file.read(len(header)) not in (b"", bytes(len(header)), header):
                raise ForeignFileError(journal)
            found = True
    return found


def _known_version(database: sqlite3.Connection, path: Path) -> int:
    version = stored_version(database)
    if version is None or (version == 0 and path.is_symlink()):
        raise ForeignFileError(path)
    if version > VERSION:
        raise StrataError(f"{path} is from a newer Strata (schema {version}).\nUpdate Strata to open it.")
    return version


def _claim(path: Path) -> None:
    """Makes the file, or checks without changing it that it holds Strata's chats. A link to those is followed."""
    has_journals = _has_journals(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(path):
        path.touch(mode=0o600)
    if not path.is_file() or path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty one
        raise ForeignFileError(path)
    # The file may be another program's, so the check must change nothing. With journals it is opened read-only, or
    # SQLite would merge them into it. With none it is opened read-write, or SQLite would leave new ones behind.
    with closing(_connect(path, "ro" if has_journals else "rw")) as database:
        database.execute("BEGIN")
        _known_version(database, path)


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    """Retries, since two programs may open a new file at once, and SQLite doesn't wait for this pragma's lock."""
    for attempts_left in range(100, -1, -1):
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not attempts_left:
                raise
            time.sleep(0.05)


def open_chats(path: Path) -> sqlite3.Connection:
    """Opens the file, and migrates it to the current schema.

    Call it once in a process. It reads the journals, and on POSIX closing a file drops all the process's locks on it.
    """
    with explained(path), ExitStack() as on_failure:
        _claim(path)
        database = on_failure.enter_context(closing(_connect(path)))
        _use_write_ahead_log(database)
        database.executescript("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        with database:
            database.execute("BEGIN IMMEDIATE")
            version = _known_version(database, path)
            if version < VERSION:
                migrate(database, version)
        if version == 1:  # version 1 left deleted chats in the file's free pages
            wipe_deleted(path)
        on_failure.pop_all()
    return database


def wipe_deleted(path: Path) -> None:
    """Rewrites the file from what it still holds, and empties its journal. It may take seconds, in any thread."""
    try:
        with closing(_connect(path)) as database:
            database.execute("VACUUM")
            is_blocked = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        problem = "another program is reading it" if is_blocked else None
    except sqlite3.Error as error:
        problem = str(error)
    if problem:
        raise StrataError(
            f"Deleted text may still be in {path} or its journal: {problem}.\n"
            "Check the free disk space, and close what has the file open. Deleting any chat then wipes it."
        )
