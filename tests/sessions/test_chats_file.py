import os
import sqlite3
from contextlib import closing

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Message
from strata_cli.engine.types.events import FinishReason
from strata_cli.sessions import schema
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.deletion import delete_chat
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat, Entry
from tests.support.links import make_link

# As both releases with version 1 wrote it, down to a deleted chat in the free pages.
VERSION_1 = """
PRAGMA journal_mode = WAL;
PRAGMA secure_delete = OFF;
CREATE TABLE chats (id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT NOT NULL, preferences TEXT NOT NULL,
    updated REAL NOT NULL, revision INTEGER NOT NULL);
CREATE TABLE entries (chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,
    role TEXT NOT NULL, text TEXT NOT NULL, reasoning TEXT NOT NULL, ending TEXT, PRIMARY KEY (chat, position));
CREATE TABLE pictures (chat TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
    FOREIGN KEY (chat, position) REFERENCES entries ON DELETE CASCADE);
CREATE INDEX pictures_by_entry ON pictures (chat, position);
INSERT INTO chats VALUES ('one', 'Hi', 'granite', '{"system": "Be brief.", "effort": "low", "temperature": 0.5,
    "top_p": 0.9, "top_k": 3, "min_p": 0.1, "repeat_penalty": 1.1, "seed": 7, "max_tokens": 9, "stops": ["x"],
    "first_entry": 1}', 1.0, 4);
INSERT INTO entries VALUES ('one', 2, 'user', 'Grüße', '', NULL), ('one', 3, 'assistant', 'Bye', '', NULL),
    ('one', 0, 'user', 'Hi', '', NULL), ('one', 1, 'assistant', 'Hello', 'Hm', 'max_tokens');
INSERT INTO pictures VALUES ('one', 0, x'0304'), ('one', 0, x'0102');
INSERT INTO entries VALUES ('gone', 0, 'user', replace(hex(zeroblob(9000)), '00', 'SECRET'), '', NULL);
DELETE FROM entries WHERE chat = 'gone';
PRAGMA user_version = 1;
"""

# As 0.2.0 wrote a chat with attachments and two versions.
VERSION_2_ROWS = """
INSERT INTO chats VALUES ('two', 'Hi', 'b', '{"system": "Be brief.", "effort": null, "temperature": null, "top_p": null,
    "top_k": null, "min_p": null, "repeat_penalty": null, "seed": null, "max_tokens": null, "stops": [],
    "first_entry": 0}', 1.0, 2, '[]', 3);
INSERT INTO messages VALUES (1, 'two', 1, 0, 'user', '', NULL), (2, 'two', 2, 1, 'assistant', 'a', 'end_of_turn'),
    (3, 'two', 3, 1, 'assistant', 'b', 'end_of_turn');
INSERT INTO parts (message, kind, name, content) VALUES (1, 'document', 'a.txt', 'alpha'),
    (1, 'picture', 'a.png', x'01'), (1, 'text', '', 'Hi'), (2, 'text', '', 'First'), (3, 'reasoning', '', 'Hm'),
    (3, 'text', '', 'Second');
"""


def write_database(path, script):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def holders(folder, text):
    return [name for name, data in contents(folder).items() if text.encode() in data]


def test_chats_saved_in_version_1_open_whole_and_what_was_deleted_goes(home):
    write_database(home / "chats.sqlite", VERSION_1)
    assert holders(home, "SECRET")
    with closing(ChatStore()) as store:
        chat = store.latest()
        assert not holders(home, "SECRET") and store.search("GRÜSSE")
        assert (chat.id, chat.model, chat.revision) == ("one", "granite", 4)
        assert chat.preferences == Preferences("Be brief.", "low", 0.5, 0.9, 3, 0.1, 1.1, 7, 9, ("x",), 1)
        assert [(entry.author, entry.text, entry.reasoning, entry.ending) for entry in chat.entries] == [
            ("You", "Hi", "", None),
            ("Assistant", "Hello", "Hm", FinishReason.MAX_TOKENS),
            ("You", "Grüße", "", None),
            ("granite", "Bye", "", None),
        ]
        assert chat.entries[0].message().parts == [Picture(b"\x03\x04"), Picture(b"\x01\x02"), "Hi"]
        chat.adopt([*chat.entries, Entry("user", "More")])
        store.save(chat)
        assert len(store.load("one").entries) == 5


def test_chats_saved_in_version_2_open_whole(home):
    ChatStore().close()
    write_database(home / "chats.sqlite", VERSION_2_ROWS)
    with closing(ChatStore()) as store:
        chat = store.latest()
    assert [last.text for last in chat.versions()] == ["First", "Second"] and chat.preferences.system == "Be brief."
    assert [(entry.author, entry.message()) for entry in chat.entries] == [
        ("You", Message("user", [Picture(b"\x01"), "a.txt:\n```\nalpha\n```\n\nHi"])),
        ("b", Message("assistant", ["Second"], "Hm")),
    ]


def test_a_migration_that_fails_leaves_version_1_as_it_was(home, monkeypatch):
    write_database(home / "chats.sqlite", VERSION_1)
    with monkeypatch.context() as patch, pytest.raises(StrataError, match="Can't use the saved chats"):
        patch.setattr(schema, "MIGRATIONS", (schema.MIGRATIONS[0], (*schema.MIGRATIONS[1], "not SQL")))
        ChatStore()
    with closing(ChatStore()) as store:
        assert len(store.latest().entries) == 4


def test_a_deleted_chat_is_in_no_file_even_while_another_program_has_it_open(home):
    with closing(ChatStore()) as store, closing(ChatStore()) as other:
        question = Entry("user", "SECRET é", attachments=[Attachment("SECRET.txt", "SECRET " * 9000)])
        doomed, kept = Chat("m", Preferences("SECRET"), [question, Entry("assistant")]), Chat("m")
        for number in range(60):  # as two replies that stream at once leave their pages mixed
            doomed.entries[-1].text += "É SECRET " * number
            store.save(doomed)
            kept.adopt([*kept.entries, Entry("user", "kept " * number)])
            other.save(kept)
        delete_chat(store, doomed.id)
        store.wipe_deleted()
        assert holders(home, "SECRET") == holders(home, "secret") == []
        assert len(other.latest().entries) == 60


def test_a_newer_file_is_refused(home):
    ChatStore().close()
    write_database(home / "chats.sqlite", "PRAGMA user_version = 99")
    with pytest.raises(StrataError, match="newer Strata"):
        ChatStore()


STRANGERS = {
    "text": lambda path: path.write_text("rubbish" * 999),
    "one byte": lambda path: path.write_text("x"),
    "database": lambda path: write_database(path, "CREATE TABLE notes (text)"),
    "similar database": lambda path: write_database(path, "CREATE TABLE chats (id); PRAGMA user_version = 1"),
    "log": lambda path: path.with_name("chats.sqlite-wal").write_text("mine"),
    "journal": lambda path: path.with_name("chats.sqlite-journal").write_text("mine"),
    "linked journal": lambda path: make_link(path.with_name("chats.sqlite-shm"), "empty"),
    "link": lambda path: make_link(path, "empty"),
    "dangling link": lambda path: make_link(path, "nothing"),
    "folder": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("kind", STRANGERS)
def test_what_is_not_stratas_is_refused_and_left_as_it_is(home, kind):
    home.mkdir()
    (home / "empty").touch()
    STRANGERS[kind](home / "chats.sqlite")
    before = contents(home)
    with pytest.raises(StrataError, match=r"(?i)move \w+ away"):
        ChatStore()
    assert contents(home) == before


def test_a_link_to_stratas_own_chats_is_followed(home, tmp_path):
    write_database(moved := tmp_path / ("moved #1.sqlite" if os.name == "nt" else "moved #1?.sqlite"), VERSION_1)
    home.mkdir()
    make_link(home / "chats.sqlite", moved)
    with closing(ChatStore()) as store:
        assert store.latest().id == "one" and (home / "chats.sqlite").is_symlink()
