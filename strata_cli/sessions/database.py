"""Saved chats, in SQLite. Several programs may have the file open at once."""

import json
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import NamedTuple

from strata_cli.base.errors import StrataError
from strata_cli.base.folders import data_folder
from strata_cli.base.pictures import Picture
from strata_cli.base.text import encodable
from strata_cli.chat.conversation import ToolCall
from strata_cli.engine.types.events import FinishReason
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.chats_file import explained, open_chats, wipe_deleted
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat, Entry, new_chat_id
from strata_cli.sessions.schema import fold, folded

_LONGEST_SEARCH = 4000  # characters, which keeps a pattern under SQLite's limit of 50,000 bytes


class ChatDeletedError(StrataError):
    def __str__(self) -> str:
        return "This chat has been deleted in another window, so no more of it is saved."


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str
    model: str
    updated: float


class _Part(NamedTuple):
    kind: str
    content: str | bytes
    name: str = ""
    call_id: str = ""

    def row(self) -> tuple[str, str, str, str | None, str | bytes]:
        """As (kind, name, call_id, folded, content)."""
        content = encodable(self.content) if isinstance(self.content, str) else self.content
        search_text = folded(content) if isinstance(content, str) and self.kind != "reasoning" else None
        return self.kind, encodable(self.name), self.call_id, search_text, content


def _parts(entry: Entry) -> Iterator[_Part]:
    if entry.role == "tool":
        yield _Part("tool_error" if entry.failed else "tool_result", entry.text, entry.tool, entry.call_id)
        return
    if entry.reasoning:
        yield _Part("reasoning", entry.reasoning)
    for attachment in entry.attachments:
        if isinstance(attachment.content, Picture):
            yield _Part("picture", attachment.content.data, attachment.name)
        else:
            yield _Part("document", attachment.content, attachment.name)
    yield _Part("text", entry.text)
    for call in entry.calls:
        yield _Part("tool_call", call.arguments, call.name, call.id)


def _write_entry(database: sqlite3.Connection, chat_id: str, entry: Entry) -> None:
    database.execute("DELETE FROM messages WHERE chat = ? AND number = ?", (chat_id, entry.number))
    message = database.execute(
        "INSERT INTO messages (chat, number, parent, role, model, ending) VALUES (?, ?, ?, ?, ?, ?)",
        (chat_id, entry.number, entry.parent, entry.role, entry.model, entry.ending),
    ).lastrowid
    database.executemany(
        "INSERT INTO parts (message, kind, name, call_id, folded, content) VALUES (?, ?, ?, ?, ?, ?)",
        [(message, *part.row()) for part in _parts(entry)],
    )


def _write_tree(database: sqlite3.Connection, chat_id: str, chat: Chat) -> None:
    """Writes the entries that are new, and the last one shown, which is the only one that can change."""
    (newest,) = database.execute("SELECT ifnull(max(number), 0) FROM messages WHERE chat = ?", (chat_id,)).fetchone()
    for entry in chat.tree.values():
        if entry.number > newest or entry is chat.entries[-1]:
            _write_entry(database, chat_id, entry)


def _read_tree(database: sqlite3.Connection, chat_id: str) -> dict[int, Entry]:
    tree: dict[int, Entry] = {}
    for number, parent, role, model, ending, kind, name, call_id, content in database.execute(
        "SELECT number, parent, role, model, ending, kind, name, call_id, content FROM messages"
        " JOIN parts ON message = messages.id WHERE chat = ? ORDER BY number, parts.id",
        (chat_id,),
    ):
        if number not in tree:
            reason = FinishReason(ending) if ending else None
            tree[number] = Entry(role, ending=reason, model=model, number=number, parent=parent)
        entry = tree[number]
        match kind:
            case "text":
                entry.text += content
            case "reasoning":
                entry.reasoning += content
            case "document":
                entry.attachments = [*entry.attachments, Attachment(name, content)]
            case "picture":
                entry.attachments = [*entry.attachments, Attachment(name, Picture(content))]
            case "tool_call":
                entry.calls = [*entry.calls, ToolCall(name, content, call_id)]
            case "tool_result" | "tool_error":
                entry.text, entry.tool, entry.call_id, entry.failed = content, name, call_id, kind == "tool_error"
            case _:
                raise StrataError(f"This chat has a {kind}, from a newer Strata.\nUpdate Strata to open it.")
    return tree


class ChatStore:
    def __init__(self) -> None:
        self._path = data_folder() / "chats.sqlite"
        self._database = open_chats(self._path)

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with explained(self._path), self._database:
            self._database.execute(f"BEGIN {kind}")
            yield self._database

    def save(self, chat: Chat, *, rewrite: bool = False) -> None:
        """If another program has changed the chat meanwhile, this one's becomes a chat of its own, with a new id.

        `rewrite` is for when more than the last entry may have changed. Raises ChatDeletedError.
        """
        identity, former_ids, revision = chat.id, chat.former_ids, chat.revision + 1
        with self._transaction("IMMEDIATE") as database:
            stored = database.execute("SELECT revision FROM chats WHERE id = ?", (identity,)).fetchone()
            if not stored and chat.revision:
                raise ChatDeletedError
            if stored and stored != (chat.revision,):
                identity, former_ids = new_chat_id(), chat.cache_ids
            row = {
                "title": encodable(chat.title),
                "model": chat.model,
                "preferences": json.dumps(asdict(chat.preferences)),
                "updated": time.time(),
                "revision": revision,
                "former_ids": json.dumps(former_ids),
                "last_message": chat.entries[-1].number,
            }
            columns, values = ", ".join(row), ", ".join(f":{name}" for name in row)
            database.execute(
                f"INSERT INTO chats (id, {columns}) VALUES (:id, {values})"
                f" ON CONFLICT (id) DO UPDATE SET ({columns}) = ({values})",
                {"id": identity, **row},
            )
            if rewrite:
                database.execute("DELETE FROM messages WHERE chat = ?", (identity,))
            _write_tree(database, identity, chat)
        chat.id, chat.former_ids, chat.revision = identity, former_ids, revision

    def load(self, identity: str) -> Chat | None:
        with self._transaction() as database:
            query = "SELECT model, preferences, revision, former_ids, last_message FROM chats WHERE id = ?"
            if not (row := database.execute(query, (identity,)).fetchone()):
                return None
            tree = _read_tree(database, identity)
        model, preferences, revision, former_ids, last_message = row
        stored = json.loads(preferences)
        wishes = Preferences(**stored | {"stops": tuple(stored["stops"])})
        chat = Chat(model, wishes, id=identity, revision=revision, former_ids=tuple(json.loads(former_ids)), tree=tree)
        chat.adopt(chat.path_to(last_message))
        return chat

    def cache_ids(self, identity: str) -> list[str]:
        """As `Chat.cache_ids`, without loading the chat."""
        with self._transaction() as database:
            row = database.execute("SELECT former_ids FROM chats WHERE id = ?", (identity,)).fetchone()
        return [*json.loads(row[0]), identity] if row else [identity]

    def was_deleted(self, chat: Chat) -> bool:
        with self._transaction() as database:
            return chat.revision > 0 and not database.execute("SELECT 1 FROM chats WHERE id = ?", (chat.id,)).fetchone()

    def search(self, text: str = "", most: int = 200) -> list[ChatSummary]:
        """The chats that hold `text` in any version, in any letter case, newest first."""
        escaped = re.sub(r"[%_\\]", r"\\\g<0>", fold(encodable(text[:_LONGEST_SEARCH])))
        with self._transaction() as database:
            rows = database.execute(
                "SELECT id, title, model, updated FROM chats WHERE EXISTS"
                " (SELECT 1 FROM messages JOIN parts ON message = messages.id"
                " WHERE chat = chats.id AND kind NOT IN ('reasoning', 'picture')"
                r" AND (ifnull(folded, content) LIKE :pattern ESCAPE '\' OR name LIKE :pattern ESCAPE '\'))"
                " ORDER BY updated DESC LIMIT :most",
                {"pattern": f"%{escaped}%", "most": most},
            )
            return [ChatSummary(*row) for row in rows]

    def latest(self) -> Chat | None:
        return next((self.load(summary.id) for summary in self.search(most=1)), None)

    def delete(self, identity: str) -> None:
        """Deletes only the chat's rows. `deletion.delete_chat` also deletes it from the prefix cache."""
        with self._transaction("IMMEDIATE") as database:
            database.execute("DELETE FROM chats WHERE id = ?", (identity,))

    def wipe_deleted(self) -> None:
        """Unlike the other methods, it may be called from any thread."""
        wipe_deleted(self._path)

    def close(self) -> None:
        self._database.close()
