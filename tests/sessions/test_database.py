import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.pictures import Picture
from strata_cli.engine.types.events import FinishReason
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat, Entry


@pytest.fixture
def store(home):
    with closing(ChatStore()) as opened:
        yield opened


def test_a_chat_comes_back_whole_and_is_found_by_any_of_its_text(store):
    entries = [
        Entry("user", "'); DROP TABLE chats; -- 100%", pictures=[Picture(b"png")]),
        Entry("assistant", "Grüße", "Hm", FinishReason.MAX_TOKENS),
    ]
    store.save(chat := Chat("m", Preferences("Be brief.", stops=("\n",), temperature=0.5), entries))
    loaded = store.latest()
    assert loaded.preferences == chat.preferences and [vars(entry) for entry in loaded.entries] == [
        vars(entry) for entry in entries
    ]
    assert [len(store.search(text)) for text in ("GRÜSSE", "100%", "_", "'); drop")] == [1, 1, 0, 1]
    store.delete(chat.id)
    assert store.latest() is None


def test_two_programs_that_continue_one_chat_each_keep_their_version(store):
    store.save(Chat("m", entries=[Entry("user", "Start")]))
    for chat, text in zip([store.latest(), store.latest()], "AB", strict=True):
        chat.entries.append(Entry("assistant", text))
        store.save(chat, 1)
    assert {tuple(entry.text for entry in store.load(found.id).entries) for found in store.search()} == {
        ("Start", "A"),
        ("Start", "B"),
    }


def test_programs_that_write_at_once_damage_nothing(home):
    script = """
import sys
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.saved_chat import Chat, Entry
store, chat = ChatStore(), Chat()
for number in range(150):
    chat.entries.append(Entry("user", f"{sys.argv[1]}{number}"))
    store.save(chat, number)
"""
    assert [writer.wait() for writer in [subprocess.Popen([sys.executable, "-c", script, name]) for name in "abc"]] == [
        0
    ] * 3
    with closing(ChatStore()) as store:
        saved = sorted([entry.text for entry in store.load(found.id).entries] for found in store.search())
    assert saved == [[f"{name}{number}" for number in range(150)] for name in "abc"]


def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(store, home):
    store.close()
    with closing(sqlite3.connect(home / "chats.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(StrataError, match="newer Strata"):
        ChatStore()
    for extra in home.glob("chats.sqlite-*"):
        extra.unlink()
    (home / "chats.sqlite").unlink()
    (home / "chats.sqlite").write_bytes(b"rubbish" * 999)
    with pytest.raises(StrataError, match="move it away"):
        ChatStore()
    assert (home / "chats.sqlite").read_bytes() == b"rubbish" * 999


FIRST_RELEASE = """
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
INSERT INTO entries VALUES ('one', 0, 'user', 'Hi', '', NULL), ('one', 1, 'assistant', 'Hello', 'Hm', 'max_tokens');
INSERT INTO pictures VALUES ('one', 0, x'0102');
PRAGMA user_version = 1;
"""


def test_chats_saved_by_the_first_release_open_whole(home):
    home.mkdir()
    with closing(sqlite3.connect(home / "chats.sqlite")) as database:
        database.executescript(FIRST_RELEASE)
    with closing(ChatStore()) as store:
        chat = store.latest()
    assert (chat.id, chat.model, chat.revision) == ("one", "granite", 4)
    assert chat.preferences == Preferences("Be brief.", "low", 0.5, 0.9, 3, 0.1, 1.1, 7, 9, ("x",), 1)
    assert [(e.role, e.text, e.reasoning, e.ending, [p.data for p in e.pictures]) for e in chat.entries] == [
        ("user", "Hi", "", None, [b"\x01\x02"]),
        ("assistant", "Hello", "Hm", FinishReason.MAX_TOKENS, []),
    ]
