"""What the chat app keeps, shows and deletes."""

import sys
from contextlib import closing

import pytest

from strata_cli.base.pictures import Picture
from strata_cli.engine.kv.folder import tag_of
from strata_cli.engine.kv.tombstones import TombstoneWatch
from strata_cli.engine.types.events import FinishReason
from strata_cli.engine.types.request import CacheScope
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.tui.messages import View
from tests.support.chat_user import piloted


def holders(home, text):
    return [path.name for path in home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def save(*entries):
    with closing(ChatStore()) as store:
        store.save(Chat("scripted", entries=list(entries)))


async def delete_first_listed(user, command):
    await user.send(command)
    await user.pilot.press("ctrl+d")
    await user.sees("for good?")
    await user.pilot.press("y", "escape")
    await user.pilot.pause()


@piloted
async def test_deleting_the_open_chat_deletes_every_copy(chatting, home):
    async with chatting("Noted", "Hello") as (user, engine):
        for text in ("/system Keep SECRET safe", "My SECRET"):
            await user.send(text)
        identity, engine_watch = user.app.chat.id, TombstoneWatch()
        assert engine.requests[0].cache_scope == CacheScope(chat=identity)
        await delete_first_listed(user, "/chats SECRET")
        assert [tombstone.tag for tombstone in engine_watch.pending()] == [tag_of(identity)]
        await user.pilot.press("up", "up")
        assert "SECRET" not in user.screen
        await user.send("Hi")
        assert "SECRET" not in engine.prompts[-1]
    assert holders(home, "SECRET") == []


@piloted
@pytest.mark.parametrize("during_a_reply", [False, True])
async def test_a_chat_that_another_window_deletes_does_not_come_back(chatting, during_a_reply):
    async with chatting("Noted, at length") as (user, engine):
        engine.pause_after = 5 if during_a_reply else None
        await user.send("My SECRET", wait=False)
        await user.sees("Noted" if during_a_reply else "finished")
        with closing(ChatStore()) as other:
            other.delete(user.app.chat.id)
        if not during_a_reply:
            await user.send("More")
        await user.sees("deleted in another window")
        assert user.texts == [] and user.app.store.search() == [] and len(engine.requests) == 1
        assert engine.cancelled == {0} if during_a_reply else user.app.composer.text == "More"


@piloted
async def test_a_trim_shows_when_the_chat_is_opened_again_and_can_be_undone(chatting):
    async with chatting("One", "Two") as (user, _):
        for text in ("First", "Second", "/trim"):
            await user.send(text)
    async with chatting("Three", resume=True) as (user, engine):
        await user.sees("2 trimmed")
        assert user.screen.index("One") < user.screen.index("no longer sent") < user.screen.index("Second")
        for text in ("/trim off", "Third"):
            await user.send(text)
        assert "First" in engine.prompts[-1] and "trimmed" not in user.screen
        assert user.app.store.latest().preferences.first_entry == 0


@piloted
async def test_any_message_can_be_edited_and_earlier_versions_reopened_or_deleted(chatting, home):
    async with chatting("One", "SECRET two", "Other two", "New one") as (user, engine):
        for text in ("First", "Second", "/retry"):
            await user.send(text)
        await user.sees("Version 2 of 2")
        await user.send("/edit fir")
        await user.pilot.press("enter")
        await user.sees("Editing your message 1 of 2")
        await user.send("First!")
        assert user.texts == ["First!", "New one"] and "Second" not in engine.prompts[-1]
        await user.send("/versions secret")
        await user.pilot.press("enter")
        await user.until(lambda: user.texts == ["First", "One", "Second", "SECRET two"])
        assert user.app.store.latest().entries[-1].text == "SECRET two"
        await user.send("/versions other")
        await user.pilot.press("enter")
        await user.sees("Version 2 of 2")
        await delete_first_listed(user, "/versions secret")
        assert [last.text for last in user.app.store.latest().versions()] == ["Other two", "New one"]
    assert holders(home, "SECRET") == []


@piloted
async def test_export_credits_each_model_and_replaces_nothing(chatting, tmp_path):
    if sys.platform == "win32":  # where links need a privilege
        (tmp_path / "link.md").touch()
    else:
        (tmp_path / "link.md").symlink_to(tmp_path / "target.md")
    async with chatting("One", "Two", " more") as (user, _):
        for name, text in (("a", "First"), ("b", "Second"), ("c", "/continue")):
            user.app.responder.name = name
            await user.send(text)
        for name in ("chat.md", "link.md"):
            await user.send(f"/export {tmp_path / name}")
        await user.sees("exists")
    assert (tmp_path / "chat.md").read_text().endswith("## a\n\nOne\n\n## You\n\nSecond\n\n## b, then c\n\nTwo more\n")
    assert not (tmp_path / "target.md").exists()


@piloted
async def test_attachments_are_counted_shown_removed_and_folded(chatting, tmp_path):
    for name, text in {"a.txt": "alpha " * 30, "b.txt": "beta " * 30, "huge.log": "x" * 900}.items():
        (tmp_path / name).write_text(text)
    async with chatting("Read") as (user, engine):
        engine.info.plan.context = user.app.responder.context = user.app.status.context = 420
        await user.send(f"/attach {tmp_path}/huge.log")
        await user.sees("Nothing was attached: the prompt would have 968 tokens")
        await user.send(f"/attach {tmp_path}/*.txt")
        await user.sees("take 360 of the context's 420 tokens")
        assert "2. b.txt (150 bytes, 165 tokens)" in user.screen
        await user.send("What is in these two files?")
        await user.sees("/detach removes the attachments")
        for text in ("/detach 2", "What is in it?"):
            await user.send(text)
        assert "alpha" in engine.prompts[-1] and "beta" not in engine.prompts[-1]
        assert "alpha" not in user.screen and "Attached" not in user.screen
        assert user.app.store.search()[0].title == "What is in it?"
        await user.pilot.click(offset=(6, user.screen.partition("▶ a.txt")[0].count("\n")))
        await user.sees("alpha alpha")
        for text in (f"/attach {tmp_path}/b.txt", "/new", "Hi"):
            await user.send(text)
        assert user.texts == ["Hi", "Read"] and "beta" not in engine.prompts[-1]


@piloted
async def test_the_user_is_told_of_pictures_that_the_model_does_not_get(chatting):
    save(Entry("user", "Look", attachments=[Attachment("a.png", Picture(b"png"))]), Entry("assistant", "Nice"))
    async with chatting("Yes", resume=True) as (user, engine):
        engine.info.sees_pictures = user.app.responder.sees_pictures = False
        await user.send("Again")
        await user.sees("can't see pictures")


@piloted
async def test_a_system_prompt_comes_from_the_settings_or_a_file(chatting, home, tmp_path):
    home.mkdir()
    (home / "config.toml").write_text('system = "Be brief."')
    (tmp_path / "notes.txt").write_text("Be a pirate.\n")
    async with chatting("Yes") as (user, engine):
        await user.sees('system "Be brief."')
        for text in ("Hi", f"/system {tmp_path}/notes.txt", "/system mistyped.txt", "Ho"):
            await user.send(text)
        assert "Be brief." in engine.prompts[0] and "system\nBe a pirate.<" in engine.prompts[-1]


@piloted
async def test_a_long_chat_renders_only_what_is_near_the_screen_and_paging_skips_nothing(chatting, monkeypatch):
    roles, rendered, whole_lines = ("user", "assistant"), [], View.whole_lines
    save(*(Entry(roles[n % 2], f"<{n}>" + "\nmore" * (n % 9), ending=FinishReason.END_OF_TURN) for n in range(2000)))
    monkeypatch.setattr(View, "whole_lines", lambda view, look: rendered.append(view) or whole_lines(view, look))
    async with chatting("", resume=True) as (user, _):
        await user.sees("<1999>")
        await user.pilot.resize_terminal(60, 30)
        await user.sees("<1999>")
        assert len(rendered) < 100
        seen = user.screen
        for _ in range(12):
            await user.pilot.press("pageup")
            await user.pilot.pause()
            seen += user.screen
        assert all(f"<{n}>" in seen for n in range(1955, 2000))
        user.app.history.scroll_home(animate=False)
        await user.sees("<0>")
        await user.pilot.resize_terminal(90, 30)
        await user.sees("<1>")
        assert len(rendered) < 300
