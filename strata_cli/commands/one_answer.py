"""`strata chat` in a pipe: the answer goes to standard output, and everything else to standard error."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.files import decode_text
from strata_cli.base.programs import as_typed
from strata_cli.base.progress import TaskProgress
from strata_cli.base.text import encodable, format_size, printable
from strata_cli.chat.chat_model import find_model
from strata_cli.clients.address import NamedServer
from strata_cli.clients.named_servers import named_responder
from strata_cli.clients.responders import server_responder
from strata_cli.commands.loading import start_model
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.engine.types.events import Event, Finish, FinishReason, Progress, Reasoning, Started, Text
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.deletion import forget_cached
from strata_cli.sessions.endings import describe_ending, is_whole
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import LocalResponder, Responder, report_unsent_pictures
from strata_cli.sessions.saved_chat import Chat, Entry, describe_call
from strata_cli.sessions.saver import Saver
from strata_cli.sessions.tools.loop import (
    CONSENT_WORDS,
    CallStep,
    Consent,
    QuestionStep,
    ReplyStep,
    ToolLoop,
    TooManyCallsError,
)
from strata_cli.sessions.tools.toolbox import Toolbox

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
    elif entry.reasoning and not entry.text:
        reporter.console.print()
    assert isinstance(event, Finish)
    return event


def _drop_typed_ahead() -> None:
    """A yes that was typed before the question was shown is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _ask(question: QuestionStep, reporter: TerminalReporter) -> Consent:
    """Nobody can answer unless both the input and the question's output are a terminal."""
    label = question.tool.label
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        flag = f"--allow-tool {as_typed(label)}"
        reporter.notice(f"{label} was not run, since there is no terminal to ask on. {flag} allows it.")
        return Consent.NO
    _drop_typed_ahead()
    reporter.notice(f"The model wants to run {label} with:\n{question.describe_arguments()}")
    reporter.console.print("Run it? y: yes, n: no, a: always for this answer [n] ", end="")
    return CONSENT_WORDS.get(sys.stdin.readline().strip().lower(), Consent.NO)


def _run_call(step: CallStep, reporter: TerminalReporter) -> None:
    reporter.note(f"Call: {describe_call(step.call)}")
    if step.run:
        step.run(reporter)
    (reporter.notice if step.result.failed else reporter.note)(step.result.describe_result())


@contextmanager
def _saving(chat: Chat, store: ChatStore | None, reporter: TerminalReporter) -> Iterator[Callable[[], None]]:
    """Yields a function that saves the chat, and saves it once more at the end, unless the question was refused."""
    if not store:
        yield lambda: None
        return
    saver, before = Saver(store, reporter.notice), chat.entries
    try:
        try:
            yield partial(saver.save, chat)
        finally:
            if chat.entries is not before:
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


def _open_responder(launch: Launch, server: NamedServer | None, chat: Chat, reporter: TerminalReporter) -> Responder:
    if server:
        return named_responder(server, launch.first_model(chat), launch.options, reporter)
    spec = find_model(launch.first_model(chat), launch.options, reporter)
    return server_responder(spec, reporter) or LocalResponder(start_model(spec, reporter))


def _answer(chat: Chat, question: Entry, responder: Responder, toolbox: Toolbox, store: ChatStore | None) -> Finish:
    """Returns how the last reply ended."""
    reporter, finish = TerminalReporter(), None
    with _saving(chat, store, reporter) as save:
        for step in ToolLoop(chat, toolbox, responder).steps([*chat.entries, question]):
            match step:
                case ReplyStep(entries):
                    turn = chat.turn(entries, toolbox.definitions, is_saved=store is not None)
                    with responder.reply(turn, reporter) as events:
                        if not finish:
                            report_unsent_pictures(turn, responder, reporter.notice)
                        reply = chat.begin_reply(entries, responder.name)
                        save()  # at once, so that whatever is cached can be found and deleted
                        finish = step.finish = _write(events, reply, reporter)
                    for call in () if reply.runnable_calls else reply.calls:
                        reporter.notice(f"Not run, since the reply was cut: {describe_call(call)}")
                case QuestionStep():
                    step.consent = _ask(step, reporter)
                case CallStep():
                    save()
                    _run_call(step, reporter)
            save()
    assert finish
    return finish


def answer_once(launch: Launch, server: NamedServer | None, prompt: str | None) -> None:
    """Only with `-c` is anything saved: a script's prompts don't belong among the user's chats."""
    reporter, toolbox = TerminalReporter(), Toolbox(launch.tools)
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
        responder = cleanup.enter_context(closing(_open_responder(launch, server, chat, reporter)))
        if toolbox.awaits_start:
            cleanup.enter_context(closing(toolbox)).start(reporter)
        try:
            finish = _answer(chat, question, responder, toolbox, store)
        except TooManyCallsError as error:
            raise StrataError(f"{error}\n--max-tool-calls raises it.") from None
        except ContextOverflowError as error:
            advice = f" The {len(toolbox.tools)} tools take part of it, and --no-tools leaves them out."
            raise StrataError(f"{error}{advice if toolbox.tools else ''}") from None
    _require_whole(finish, launch)
    reporter.note(
        f"{finish.output_tokens:,} tokens at {finish.tokens_per_second:.1f} tok/s; {describe_ending(finish.reason)}"
    )
