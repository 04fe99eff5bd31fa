"""Saved chats, in SQLite. Several programs may have the file open at once."""

import json
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from strata_cli.base.errors import StrataError
from strata_cli.base.folders import data_folder
from strata_cli.base.pictures import Picture
from strata_cli.base.text import encodable
from strata_cli.engine.types.events import FinishReason
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat, Entry

# Each brings the schema from the version that is its index to the next. Released ones never change.
MIGRATIONS = (
    (
        "CREATE TABLE chats (id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT NOT NULL,"
        " preferences TEXT NOT NULL, updated REAL NOT NULL, revision INTEGER NOT NULL)",
        "CREATE TABLE entries (chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,"
        " role TEXT NOT NULL, text TEXT NOT NULL, reasoning TEXT NOT NULL, ending TEXT, PRIMARY KEY (chat, position))",
        "CREATE TABLE pictures (chat TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,"
        " FOREIGN KEY (chat, position) REFERENCES entries ON DELETE CASCADE)",
        "CREATE INDEX pictures_by_entry ON pictures (chat, position)",
    ),
)


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str
    model: str
    updated: float


class ChatStore:
    def __init__(self) -> None:
        self._path = data_folder() / "chats.sqlite"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
        with self._explained():
            self._database = sqlite3.connect(self._path, timeout=10, isolation_level=None)
            self._database.create_function("casefold", 1, str.casefold, deterministic=True)
            self._use_write_ahead_log()
            self._database.executescript("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON")
        with self._transaction("IMMEDIATE") as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise StrataError(f"{self._path} is from a newer Strata (schema {version}).\nUpdate Strata to open it.")
            for statement in (statement for step in MIGRATIONS[version:] for statement in step):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _use_write_ahead_log(self) -> None:
        """SQLite doesn't wait for the lock that this takes, and two programs may start on a new file at once."""
        for attempts_left in range(100, -1, -1):
            try:
                self._database.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not attempts_left:
                    raise
                time.sleep(0.05)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StrataError(
                f"Can't use the saved chats in {self._path}: {error}.\n"
                "Check the free disk space. If the file is damaged, move it away to start afresh."
            ) from None

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with self._explained(), self._database:
            self._database.execute(f"BEGIN {kind}")
            yield self._database

    def save(self, chat: Chat, first_changed: int = 0) -> None:
        """If another program has changed or deleted the chat meanwhile, this version becomes a chat of its own."""
        with self._transaction("IMMEDIATE") as database:
            stored = database.execute("SELECT revision FROM chats WHERE id = ?", (chat.id,)).fetchone()
            identity, first = (chat.id, first_changed) if stored == (chat.revision,) else (uuid.uuid4().hex, 0)
            preferences = json.dumps(asdict(chat.preferences))
            database.execute(
                "INSERT INTO chats VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
                " SET (title, model, preferences, updated, revision)"
                " = (excluded.title, excluded.model, excluded.preferences, excluded.updated, excluded.revision)",
                (identity, encodable(chat.title), chat.model, preferences, time.time(), chat.revision + 1),
            )
            database.execute("DELETE FROM entries WHERE chat = ? AND position >= ?", (identity, first))
            for position, entry in enumerate(chat.entries[first:], first):
                row = (identity, position, entry.role, encodable(entry.text), entry.reasoning, entry.ending)
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", row)
                pictures = [(identity, position, picture.data) for picture in entry.pictures]
                database.executemany("INSERT INTO pictures VALUES (?, ?, ?)", pictures)
        chat.id, chat.revision = identity, chat.revision + 1

    def load(self, identity: str) -> Chat | None:
        with self._transaction() as database:
            row = database.execute(
                "SELECT model, preferences, revision FROM chats WHERE id = ?", (identity,)
            ).fetchone()
            if not row:
                return None
            query = "SELECT role, text, reasoning, ending FROM entries WHERE chat = ? ORDER BY position"
            entries = [
                Entry(role, text, reasoning, ending and FinishReason(ending))
                for role, text, reasoning, ending in database.execute(query, (identity,))
            ]
            for position, data in database.execute(
                "SELECT position, data FROM pictures WHERE chat = ? ORDER BY rowid", (identity,)
            ):
                entries[position].pictures.append(Picture(data))
        stored = json.loads(row[1])
        return Chat(row[0], Preferences(**stored | {"stops": tuple(stored["stops"])}), entries, identity, row[2])

    def search(self, text: str = "", most: int = 200) -> list[ChatSummary]:
        """The chats that hold `text`, in any letter case, newest first."""
        with self._transaction() as database:
            rows = database.execute(
                "SELECT id, title, model, updated FROM chats WHERE EXISTS"
                " (SELECT 1 FROM entries WHERE chat = chats.id AND instr(casefold(text), ?))"
                " ORDER BY updated DESC LIMIT ?",
                (encodable(text).casefold(), most),
            )
            return [ChatSummary(*row) for row in rows]

    def latest(self) -> Chat | None:
        return next((self.load(summary.id) for summary in self.search(most=1)), None)

    def delete(self, identity: str) -> None:
        with self._transaction("IMMEDIATE") as database:
            database.execute("DELETE FROM chats WHERE id = ?", (identity,))

    def close(self) -> None:
        self._database.close()
