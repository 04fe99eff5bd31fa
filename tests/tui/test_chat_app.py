import io
import os
import select
import subprocess
from contextlib import closing, suppress

import pytest
from PIL import Image
from textual import events
from textual._xterm_parser import XTermParser

from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import Sampling
from strata_cli.clients.registry import RunningServer
from strata_cli.clients.remote import RemoteResponder
from strata_cli.engine.types.events import FinishReason
from strata_cli.planning.advice import Suggestion
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.tui import app as app_module
from strata_cli.tui import dialogs, monitor
from strata_cli.tui.app import ChatApp
from strata_cli.tui.look import Look
from strata_cli.tui.markdown.streaming import StreamedMarkdown
from tests.support.chat_user import User, piloted
from tests.support.program import STRATA, eventually, serving
from tests.support.scripted import ScriptedLoader, ScriptedModel, hosting
from tests.support.tiny import THINKING_CHATML

RICH_REPLY = "# Plan\n\nUse **this**:\n\n```python\nprint(1)\n```\n\n"
RICH_REPLY += "1. one\n2. two\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```sh\nls\n```"
LISTS = (
    "Steps:\n9. no list\n\n9. nine\n10. ten\n    - inner\n\n    more\n\n11. last\n- a\nlazy\n-\n- - -\nTitle\n---\n* b"
)

pytestmark = pytest.mark.usefixtures("home")


@piloted
async def test_typing_sending_history_and_pasting(chatting):
    async with chatting("Hello back") as (user, engine):
        await user.pilot.press("h", "i", "ctrl+j", "x", "enter")
        await user.sees("hits 75% · finished · scripted")
        assert user.texts == ["hi\nx", "Hello back"] and "tok/s · context" in user.screen
        await user.pilot.press("d", "up")
        assert user.app.composer.text == "hi\nx"
        await user.pilot.press("down")
        user.app.post_message(events.Paste("one\rtwo\r\nthree\r"))
        await user.until(lambda: user.app.composer.text == "done\ntwo\nthree\n")
        assert len(engine.requests) == 1


@piloted
async def test_invisible_characters_are_typed_sent_and_searched_for(chatting):
    # Joiners, no-break and wide spaces, a direction mark, a soft hyphen, a flag's tag, private use, and a new emoji.
    text = "a\u200cb\u200dc\u00a0d\u202fe\u3000f\u200fg\u00adh\U000e0067i\uf8ffj\U0001fae9k"

    async def typed(user, keys):
        for event in XTermParser().feed(keys):
            user.app.post_message(event)
        await user.pilot.pause()

    async with chatting("Yes") as (user, engine):
        await typed(user, f"{text}\u2028\x1b[32;2;8204u\x07z\r")
        await user.until(lambda: user.texts == [f"{text}\n\u200cz", "Yes"] and not user.app.busy)
        assert text in engine.prompts[-1]
        await user.send("/stop \u00a0!")
        assert user.app.chat.preferences.stops == ("\u00a0!",)
        await user.send("/chats")
        await user.sees("Saved chats")
        await typed(user, text)
        await user.until(lambda: user.app.focused.value == text)
        assert user.app.screen.query_one("OptionList").option_count == 1


@piloted
async def test_a_wait_for_the_server_to_load_shows_and_esc_gives_the_message_back(monkeypatch):
    loader = ScriptedLoader(ScriptedModel("Other", name="other"), ScriptedModel("Mine", name="mine"))
    with hosting(loader) as (host, client):
        eventually(lambda: host.loads)
        loader.gate.clear()
        record = RunningServer(0, str(client.base_url).rstrip("/"), "mine", 1000, 1, False, None, None)
        monkeypatch.setattr(app_module, "open_responder", lambda *_: RemoteResponder(record, Sampling()))
        async with ChatApp(Launch("mine", EngineOptions())).run_test() as pilot:
            user = User(pilot)
            await user.send("Hi", wait=False)
            await user.sees("Loading mine ━━━━━━━━━━·········· 50%")
            await pilot.press("escape")
            await user.until(lambda: user.app.composer.text == "Hi" and not user.app.busy)
            loader.gate.set()
            await user.send("Hi")
            assert user.texts == ["Hi", "Mine"]


@piloted
async def test_streamed_markdown_equals_whole_markdown_and_code_can_be_copied(chatting):
    async with chatting(RICH_REPLY) as (user, _):
        await user.send("Go")
        look = Look.of(user.app, 60)
        for text in (LISTS, RICH_REPLY):
            streamed = StreamedMarkdown()
            for end in range(len(text) + 1):
                whole = StreamedMarkdown().lines(text[:end], look)
                assert streamed.lines(text[:end], look) == whole, text[:end]
        assert "Use this:" in user.screen and "```" not in user.screen
        code = next(line for line in whole if any(segment.text == "print" for segment in line))
        assert len({segment.style.color for segment in code}) > 2
        for command, copied in (("/copy", RICH_REPLY), ("/copy code", "ls\n"), ("/copy code 1", "print(1)\n")):
            await user.send(command)
            assert user.app.clipboard == copied


@piloted
async def test_thinking_shows_as_it_is_written_and_then_folds(chatting):
    async with chatting("Let me ponder.</think>Done.", template=THINKING_CHATML) as (user, engine):
        engine.pause_after = 14
        await user.send("Go", wait=False)
        await user.sees("Let me ponder.")
        engine.gate.set()
        await user.sees("finished")
        assert "▶ Thinking" in user.screen and "ponder" not in user.screen
        await user.pilot.press("ctrl+t")
        await user.sees("Let me ponder.")
        await user.pilot.click(offset=(6, user.screen.partition("▼")[0].count("\n")))
        await user.sees("▶ Thinking")


@piloted
async def test_escape_keeps_the_partial_answer_which_can_be_continued_retried_or_edited(chatting):
    async with chatting("Once upon a time", " and so on", "Another", "Edited answer") as (user, engine):
        engine.pause_after = 9
        await user.send("Story", wait=False)
        await user.sees("Once upon")
        await user.pilot.press("escape")
        await user.sees("Stopped. /continue")
        assert engine.cancelled == {0} and user.app.store.latest().entries[1].ending is FinishReason.CANCELLED
        engine.pause_after = None
        await user.send("/continue")
        assert user.texts == ["Story", "Once upon and so on"] and engine.prompts[-1].endswith("assistant\nOnce upon")
        await user.send("/retry")
        assert user.texts == ["Story", "Another"]
        await user.until(lambda: "Once upon" not in user.screen)
        await user.send("/edit")
        await user.pilot.press("!", "enter")
        await user.sees("Edited answer")
        await user.until(lambda: not user.app.busy)
        assert [entry.text for entry in user.app.store.latest().entries] == ["Story!", "Edited answer"]


@piloted
@pytest.mark.slow
async def test_commands_complete_explain_and_reach_the_request(chatting, tmp_path):
    async with chatting("one\ntwo", template=THINKING_CHATML) as (user, engine):
        await user.pilot.press(*"/sy")
        await user.sees("Show or set the system prompt")
        await user.pilot.press("tab", *"Be brief", "enter")
        for command in ("/think none", "/set temperature 0.25", "/set max-tokens 50", "/stop \\n", "Hi"):
            await user.send(command)
        request = engine.requests[-1]
        assert (request.sampling.temperature, request.max_tokens, request.stops, user.texts[1]) == (
            0.25,
            50,
            ("\n",),
            "one",
        )
        assert "system\nBe brief" in engine.prompts[-1] and engine.prompts[-1].endswith("</think>\n\n")
        for command, answer in (
            ("/set top_p 9", "top_p must be"),
            ("/retyr", "Did you mean /retry"),
            ("/help", "Ctrl+Q quits"),
        ):
            await user.send(command)
            await user.sees(answer)
        for _ in range(2):
            await user.send(f"/export {tmp_path}/chat.md")
        await user.sees("exists")
        assert "## You\n\nHi\n\n## scripted\n\none" in (tmp_path / "chat.md").read_text()
        await user.send("/theme light")
        assert not user.app.current_theme.dark


@piloted
async def test_attaching_a_file_and_a_picture(chatting, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"\xef\xbb\xbfline ```\r\n")
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    async with chatting("Seen") as (user, engine):
        user.app.composer.put(f"/attach {tmp_path}/no")
        await user.pilot.press("tab", "enter")
        for text in (f"/attach '{tmp_path}/photo.png'", "Look", "Again"):
            await user.send(text)
        assert (
            "<picture>notes.txt:\n````\nline ```\n````\n\nLook" in engine.prompts[-2]
            and engine.prompts[-1].count("<picture>") == 1
        )


@piloted
async def test_a_full_context_is_said_and_trim_is_a_way_on(chatting):
    async with chatting("x" * 30 + "y" * 30, "z" * 99, "Fine") as (user, engine):
        engine.info.plan.context = 220
        await user.send("First")
        await user.send("Second")
        await user.sees("The context is full")
        await user.send("Third")
        await user.sees("Nothing was sent")
        assert user.app.composer.text == "Third" and len(user.texts) == 4
        await user.send("/trim")
        await user.send("Third")
        assert user.texts[-1] == "Fine" and len(user.texts) == 6 and "First" not in engine.prompts[-1]


@piloted
async def test_escape_sequences_and_markup_are_shown_as_text(chatting):
    hostile = "\x1b[2J\x1b]0;title\x07 [bold red]x[/] [/oops] <b>tag</b>"
    async with chatting(f"{hostile}</think>{hostile} &#27;[1m\n\n```\n{hostile}\n```", template=THINKING_CHATML) as (
        user,
        _,
    ):
        user.app.post_message(events.Paste(hostile))
        await user.until(lambda: user.app.composer.text)
        await user.pilot.press("enter")
        await user.sees("finished")
        await user.pilot.press("ctrl+t")
        await user.until(lambda: user.screen.count("␛[2J␛]0;title␇ [bold red]x[/] [/oops] <b>tag</b>") == 4)
        assert "\x1b" not in user.screen
        await user.send("/chats")
        await user.sees("Saved chats")
        assert "[bold red]x[/] [/oops]" in user.screen


@piloted
async def test_chats_are_searched_reopened_and_deleted(chatting):
    async with chatting("About cats", "About dogs") as (user, _):
        for text in ("First chat", "/new", "Second chat", "/chats"):
            await user.send(text)
        await user.pilot.press(*"cats", "enter")
        await user.until(lambda: user.texts == ["First chat", "About cats"])
        await user.send("/chats dogs")
        await user.pilot.press("ctrl+d")
        await user.sees("Delete this chat")
        await user.pilot.press("y", "escape")
        assert [found.title for found in user.app.store.search()] == ["First chat"]


@piloted
@pytest.mark.slow
async def test_with_200_messages_typing_and_scrolling_work_during_a_reply(chatting):
    entries = [
        Entry(("user", "assistant")[n % 2], f"Message {n}\n\n{RICH_REPLY * (n % 2)}", ending=FinishReason.END_OF_TURN)
        for n in range(200)
    ]
    with closing(ChatStore()) as store:
        store.save(Chat("scripted", entries=entries))
    async with chatting("word " * 2000, resume=True) as (user, engine):
        engine.pause_after = 1000
        await user.send("More", wait=False)
        await user.sees("word word")
        await user.pilot.press("o", "k", "pageup", "pageup")
        await user.sees("Message 19")
        assert user.app.composer.text == "ok" and user.app.busy and len(user.app.history.views) == 202
        engine.gate.set()
        await user.sees("finished")
        assert "Message 19" in user.screen, "the view stays where it was scrolled to"
        await user.send("/system")
        for size in ((60, 20), (160, 50)):
            await user.pilot.resize_terminal(*size)
            await user.sees("System prompt: (none)")


@piloted
@pytest.mark.slow
async def test_with_no_model_a_picker_leads_through_packing(monkeypatch, tiny):
    monkeypatch.setattr(
        dialogs,
        "catalogue_suggestions",
        lambda *_: [Suggestion("a/b", "?", "Can't get a/b"), Suggestion(str(tiny), "1 MB", "RAM 1 MB", True, True)],
    )
    async with ChatApp(Launch(None, EngineOptions(), {"max_tokens": 5, "temperature": 0})).run_test(
        size=(160, 40)
    ) as pilot:
        user = User(pilot)
        await user.sees("(recommended)")
        await pilot.press("enter")
        await user.send("Hi")
        await user.sees("cut at the token limit · qwen35moe")
        await user.send("/model none.gguf")
        await user.sees("There is no file")
        assert user.texts == ["Hi", "bcdef"] and user.app.responder, "a typo doesn't cost the loaded model"


@piloted
async def test_a_long_prompt_shows_progress(chatting):
    async with chatting("Done") as (user, engine):
        engine.pause_after = 0
        await user.send("Go!", wait=False)
        assert "Interrupted" not in user.screen
        size = len(engine.requests[0].prompt)
        await user.sees("Reading the prompt ━━━━")
        assert f" {size // 2}/{size} tokens" in user.screen


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@piloted
async def test_after_kill_9_in_mid_reply_the_partial_answer_is_there(chatting, smol):
    terminal, child_end = os.openpty()
    process = subprocess.Popen(
        [*STRATA, "chat", smol, "--temperature", "0"], stdin=child_end, stdout=child_end, stderr=child_end
    )
    shown = io.BytesIO()

    def read():
        while select.select([terminal], [], [], 0)[0]:
            shown.write(os.read(terminal, 2**16))
        return shown.getvalue()

    with closing(ChatStore()) as store, suppress(ProcessLookupError):
        eventually(lambda: b"context 0/" in read())
        os.write(terminal, b"Write a very long story.\r")
        eventually(lambda: read() and (chat := store.latest()) and len(chat.entries[-1].text) > 30)
        process.kill()
        process.wait()
        partial = store.latest().entries[1]
    assert partial.ending is None
    async with chatting("", resume=True) as (user, _):
        await user.sees(partial.text[:25])
        await user.sees("Interrupted. /continue")


@piloted
@pytest.mark.slow
async def test_the_monitor_shows_requests_memory_and_experts(tiny, monkeypatch):
    monkeypatch.setattr(monitor, "POLL_SECONDS", 0.1)
    with serving(tiny, "--api-key", "sesame") as server:
        async with monitor.MonitorApp(server.record).run_test(size=(80, 24)) as pilot:
            user = User(pilot)
            server.ok("/v1/completions", prompt="abc", stop="x")
            await user.sees("stop_string")
            assert all(word in user.screen for word in ("RAM: ", "Prompt tokens reused", "▀", "tok/s now"))
            server.engine_process().parent().kill()
            await user.sees("has stopped answering")
