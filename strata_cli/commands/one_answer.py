"""`strata chat` in a pipe: the answer goes to standard output, and everything else to standard error."""

import os
import select
import stat
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.files import decode_text
from strata_cli.base.options import EngineOptions
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import TaskProgress
from strata_cli.base.text import encodable, format_size, printable
from strata_cli.chat.chat_model import find_model
from strata_cli.clients.remote import attach
from strata_cli.commands.loading import start_model
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.engine.types.events import Event, Finish, FinishReason, Progress, Reasoning, Started, Text
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.endings import describe_ending
from strata_cli.sessions.responder import LocalResponder, Responder
from strata_cli.sessions.saved_chat import Chat, Entry

_MAX_PIPED_BYTES = 16 * 10**6
_PIPE_PATIENCE_SECONDS = 3


def _piped_text(reporter: TerminalReporter, *, optional: bool) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    # Programs that run others often leave them an input that never ends.
    if optional and sys.platform != "win32" and not stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
        if not select.select([sys.stdin], [], [], _PIPE_PATIENCE_SECONDS)[0]:
            reporter.notice(f"Nothing was piped in within {_PIPE_PATIENCE_SECONDS} seconds, so only -p is answered.")
            return ""
    data = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    if len(data) > _MAX_PIPED_BYTES:
        raise StrataError(f"The piped input is larger than the limit of {format_size(_MAX_PIPED_BYTES)}. Send less.")
    return decode_text(data, "The piped input").replace("\r\n", "\n").strip("\n")


def _write(events: Iterable[Event], entry: Entry, reporter: TerminalReporter) -> Finish:
    on_terminal = sys.stdout.isatty()
    with ExitStack() as reading:
        update = None
        for event in events:
            if isinstance(event, Started):
                update = reading.enter_context(
                    reporter.showing(TaskProgress.reading(event.prompt_tokens, event.cached_tokens))
                )
            elif isinstance(event, Progress) and update:
                update(event.done)
            elif isinstance(event, Reasoning):
                reading.close()
                reporter.console.print(printable(event.text), style="dim", end="", soft_wrap=True)
            elif isinstance(event, Text):
                reading.close()
                if entry.reasoning and not entry.text:
                    reporter.console.print()
                print(printable(event.text) if on_terminal else event.text, end="", flush=True)
            entry.absorb(event)
    if entry.text and not entry.text.endswith("\n"):
        print(flush=True)
    assert isinstance(event, Finish)
    return event


def answer_once(
    model: str | None,
    options: EngineOptions,
    prompt: str | None,
    pictures: list[Picture],
    changes: Mapping[str, Any],
    *,
    resume: bool,
) -> None:
    """Only with `resume` is anything saved: a script's prompts don't belong among the user's chats."""
    reporter = TerminalReporter()
    text = "\n\n".join(filter(None, (_piped_text(reporter, optional=prompt is not None), encodable(prompt or ""))))
    if not text.strip():
        raise StrataError("There is no prompt.\nGive one with -p TEXT, or pipe it in.")
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(ChatStore())) if resume else None
        chat = (store.latest() if store else None) or Chat()
        chat.preferences = chat.preferences.changed(**changes)
        spec = find_model(model or chat.packed_model(), options, reporter)
        responder: Responder = attach(spec, reporter) or LocalResponder(start_model(spec, reporter))
        cleanup.callback(responder.close)
        chat.model = spec.name
        chat.entries.append(Entry("user", text, pictures=pictures))
        events = cleanup.enter_context(responder.reply(chat.turn(), reporter))
        chat.entries.append(answer := Entry("assistant"))
        if store:
            cleanup.callback(store.save, chat)
        finish = _write(events, answer, reporter)
    if finish.reason in (FinishReason.FAILED, FinishReason.CANCELLED):
        raise StrataError(finish.detail or "The reply was cancelled.")
    reporter.note(
        f"{finish.output_tokens:,} tokens at {finish.tokens_per_second:.1f} tok/s; {describe_ending(finish.reason)}"
    )
