"""`strata chat` in a pipe: the answer goes to standard output, and everything else to standard error."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from strata_cli.base.errors import StrataError
from strata_cli.base.files import decode_text
from strata_cli.base.progress import TaskProgress
from strata_cli.base.text import encodable, format_size, printable
from strata_cli.chat.chat_model import find_model
from strata_cli.clients.responders import server_responder
from strata_cli.commands.loading import start_model
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.engine.types.events import Event, Finish, FinishReason, Progress, Reasoning, Started, Text
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.deletion import forget_cached
from strata_cli.sessions.endings import describe_ending, is_whole
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import LocalResponder, report_unsent_pictures
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.sessions.saver import Saver

_MAX_PIPED_BYTES = 16 * 10**6
_QUIET_WAIT_SECONDS = 1
_NO_INPUT = "<NUL" if sys.platform == "win32" else "</dev/null"

_WAYS_ON = {
    FinishReason.CONTEXT_FULL: "Send less, or raise --max-context.",
    FinishReason.MAX_TOKENS: "The limit was saved with this chat. --max-tokens sets another.",
    FinishReason.REPETITION: "Try again, or raise --temperature or --repeat-penalty.",
}


def _piped_text(reporter: TerminalReporter, *, optional: bool) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    # Programs that run others often leave them an input that never ends.
    advice = f" To answer without it, add {_NO_INPUT} to the command." if optional else ""
    reminder = threading.Timer(_QUIET_WAIT_SECONDS, reporter.notice, [f"Waiting for the piped input to end.{advice}"])
    reminder.start()
    try:
        data = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    finally:
        reminder.cancel()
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


@contextmanager
def _saving(chat: Chat, store: ChatStore, reporter: TerminalReporter) -> Iterator[None]:
    """Saves the question at once, so that whatever is cached can be found and deleted, and the answer at the end."""
    saver = Saver(store, reporter.notice)
    try:
        saver.save(chat)
        try:
            yield
        finally:
            saver.save(chat)
    except ChatDeletedError:
        forget_cached(chat.cache_ids)
        raise
    if saver.is_failing:
        raise StrataError("The answer could not be saved, so -c won't go on from it.")


def _require_whole(finish: Finish, launch: Launch) -> None:
    """A script can tell only by the exit status that it has part of an answer. A cut that it asked for is no error."""
    if is_whole(finish.reason) or (finish.reason is FinishReason.MAX_TOKENS and "max_tokens" in launch.preferences):
        return
    if finish.reason is FinishReason.FAILED and finish.detail:
        raise StrataError(finish.detail)
    raise StrataError(
        f"The answer is not whole: after {finish.output_tokens:,} tokens it was {describe_ending(finish.reason)}.\n"
        + _WAYS_ON.get(finish.reason, "Try again.")
    )


def answer_once(launch: Launch, prompt: str | None) -> None:
    """Only with `-c` is anything saved: a script's prompts don't belong among the user's chats."""
    reporter = TerminalReporter()
    piped, typed = _piped_text(reporter, optional=prompt is not None), encodable(prompt or "")
    if not piped.strip() and not typed.strip():
        raise StrataError("There is no prompt.\nGive one with -p TEXT, or pipe it in.")
    question = Entry("user", typed or piped, attachments=launch.attachments)
    if piped and typed:
        question.attachments = [*launch.attachments, Attachment("", piped)]
    with ExitStack() as cleanup:
        store = cleanup.enter_context(closing(ChatStore())) if launch.resume else None
        chat = launch.first_chat(store, reporter.notice)
        if chat.entries and (settings := chat.preferences.describe_settings()):
            reporter.note(settings)
        if chat.preferences.first_entry:
            reporter.notice(f"{chat.preferences.describe_trim()} /trim off in `strata chat -c` sends them again.")
        spec = find_model(launch.model or chat.packed_model(), launch.options, reporter)
        responder = server_responder(spec, reporter) or LocalResponder(start_model(spec, reporter))
        cleanup.callback(responder.close)
        turn = chat.turn([*chat.entries, question], is_saved=launch.resume)
        events = cleanup.enter_context(responder.reply(turn, reporter))
        report_unsent_pictures(turn, responder, reporter.notice)
        answer = chat.begin_reply([*chat.entries, question], spec.name)
        if store:
            cleanup.enter_context(_saving(chat, store, reporter))
        finish = _write(events, answer, reporter)
    _require_whole(finish, launch)
    reporter.note(
        f"{finish.output_tokens:,} tokens at {finish.tokens_per_second:.1f} tok/s; {describe_ending(finish.reason)}"
    )
