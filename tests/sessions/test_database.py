import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.pictures import Picture
from strata_cli.engine.types.events import FinishReason
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.deletion import delete_version
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat, Entry


@pytest.fixture
def store(home):
    with closing(ChatStore()) as opened:
        yield opened


def test_a_chat_comes_back_whole_and_is_found_by_any_of_its_text(store):
    files = [Attachment("a.png", Picture(b"png")), Attachment("Notes.txt", "ÉTÉ\0after"), Attachment("", "piped")]
    entries = [
        Entry("user", "'); DROP TABLE chats; -- 100%", attachments=files),
        Entry("assistant", "Grüße", "Hm", FinishReason.MAX_TOKENS, model="m"),
    ]
    store.save(chat := Chat("m", Preferences("Be brief.", stops=("\n",), temperature=0.5), entries))
    loaded = store.latest()
    assert loaded.preferences == chat.preferences and [vars(entry) for entry in loaded.entries] == [
        vars(entry) for entry in entries
    ]
    assert all(store.search(text) for text in ("GRÜSSE", "100%", "'); drop", "été", "AFTER", "notes.TXT"))
    assert not any(store.search(text) for text in ("_", "1%0", "\\", "png", "x" * 60_000))
    store.delete(chat.id)
    assert store.latest() is None


def test_two_programs_that_continue_one_chat_each_keep_their_version(store):
    store.save(Chat("m", entries=[Entry("user", "Start")]))
    for chat, text in zip([store.latest(), store.latest()], "AB", strict=True):
        chat.adopt([*chat.entries, Entry("assistant", text)])
        store.save(chat)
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
    chat.adopt([*chat.entries, Entry("user", f"{sys.argv[1]}{number}")])
    store.save(chat)
"""
    assert [writer.wait() for writer in [subprocess.Popen([sys.executable, "-c", script, name]) for name in "abc"]] == [
        0
    ] * 3
    with closing(ChatStore()) as store:
        saved = sorted([entry.text for entry in store.load(found.id).entries] for found in store.search())
    assert saved == [[f"{name}{number}" for number in range(150)] for name in "abc"]


def test_every_version_is_saved_and_one_can_be_dropped(store):
    chat = Chat(
        "m", entries=[Entry("user", "Q"), Entry("assistant", "A1"), Entry("user", "R"), Entry("assistant", "B")]
    )
    store.save(chat)
    for entries in ([chat.entries[0], Entry("assistant", "A2")], [Entry("user", "P"), Entry("assistant", "C")]):
        chat.adopt(entries)
        store.save(chat)

    def versions():
        loaded = store.latest()
        return [" ".join(entry.text for entry in loaded.path_to(last.number)) for last in loaded.versions()]

    assert versions() == ["Q A1 R B", "Q A2", "P C"] and store.latest().title == "P"
    chat.drop_version(chat.versions()[0])
    store.save(chat, rewrite=True)
    assert versions() == ["Q A2", "P C"]


def test_a_chat_that_was_deleted_elsewhere_is_not_saved_again(store):
    store.save(chat := Chat("m", entries=[Entry("user", "Start")]))
    store.delete(chat.id)
    with pytest.raises(ChatDeletedError):
        store.save(chat)
    assert store.search() == []


def test_a_chat_with_a_kind_of_part_that_is_not_known_is_refused(store, home):
    store.save(Chat("m", entries=[Entry("user", "Start")]))
    with closing(sqlite3.connect(home / "chats.sqlite")) as database, database:
        database.execute("INSERT INTO parts (message, kind, name, call_id, content) VALUES (1, 'sound', 'f', 1, '{}')")
    with pytest.raises(StrataError, match="newer Strata"):
        store.latest()


def test_a_version_that_could_not_be_deleted_stays_and_later_messages_are_saved_whole(store, monkeypatch):
    chat = Chat("m", entries=[Entry("user", "Q"), Entry("assistant", "Kept")])
    kept, doomed = chat.entries, Entry("assistant", "Doomed")
    chat.adopt([kept[0], doomed])
    store.save(chat)
    chat.adopt(kept)
    with monkeypatch.context() as patch, pytest.raises(StrataError, match="full"):
        patch.setattr(store, "save", Mock(side_effect=StrataError("The disk is full.")))
        delete_version(store, chat, doomed)
    chat.adopt([*kept, Entry("user", "More"), Entry("assistant", "Yes")])
    store.save(chat)
    assert [entry.text for entry in store.latest().entries] == ["Q", "Kept", "More", "Yes"]
    assert doomed in chat.versions()
