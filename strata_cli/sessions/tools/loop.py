"""Answering one message: the model replies, its calls are run, and it replies again, until it makes no more.

`ToolLoop.steps` decides what happens next. The chat app or `chat -p` carries each step out in its own way, and saves
the chat before it asks for the next.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import MAX_NESTING, Json, nesting, parse_json
from strata_cli.base.pictures import MAX_PICTURES
from strata_cli.base.progress import Reporter
from strata_cli.base.text import encodable
from strata_cli.chat.conversation import ToolCall
from strata_cli.engine.types.events import Finish
from strata_cli.sessions.responder import Responder
from strata_cli.sessions.saved_chat import Chat, Entry, unanswered_calls
from strata_cli.sessions.tools.toolbox import ServerTool, Toolbox

_MAX_RESULT_CHARACTERS = 10**6
_LEAST_RESULT_TOKENS = 256  # a result this short is never cut

_REFUSED = "The user did not allow this call, so it was not run."
_STOPPED = "This call was stopped before it answered. It may or may not have taken effect."


class TooManyCallsError(StrataError):
    """The model is still calling tools, and has had as many calls as one message gets."""


class Consent(Enum):
    NO = auto()
    ONCE = auto()
    ALWAYS = auto()


CONSENT_WORDS = {
    **dict.fromkeys(("y", "yes"), Consent.ONCE),
    **dict.fromkeys(("n", "no"), Consent.NO),
    **dict.fromkeys(("a", "always"), Consent.ALWAYS),
}


@dataclass
class ReplyStep:
    """Have the model reply to `entries`, and set `finish`."""

    entries: list[Entry]
    finish: Finish | None = None


@dataclass
class QuestionStep:
    """Ask the user whether this call may run, and set `consent`."""

    tool: ServerTool
    arguments: Json
    consent: Consent = Consent.NO

    def describe_arguments(self) -> str:
        """All that the tool would get. Invisible characters and direction marks, which could hide some, are escaped."""
        text = json.dumps(self.arguments, indent=2, ensure_ascii=False)
        return "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in text)


@dataclass
class CallStep:
    """Save the chat, so that a crash can't hide that the call began. Then `run` it in any thread, and show `result`."""

    call: ToolCall
    result: Entry
    run: Callable[[Reporter], None] | None = None  # None if the call is not to be run


Step = ReplyStep | QuestionStep | CallStep


class ToolLoop:
    def __init__(self, chat: Chat, toolbox: Toolbox, responder: Responder) -> None:
        self._chat, self._toolbox, self._responder = chat, toolbox, responder
        self._used_tokens: int | None = None  # of the context. Each reply tells it.

    def steps(self, entries: list[Entry]) -> Iterator[Step]:
        """If `entries` end in calls that have no result, those come first. Raises TooManyCallsError."""
        calls_left = most = self._toolbox.settings.most_calls
        while True:
            for call in unanswered_calls(entries):
                if not calls_left:
                    raise TooManyCallsError(f"The model has made {most:,} calls for one message, which is the limit.")
                calls_left -= 1
                yield from self._call_steps(call)
                entries = self._chat.entries
            reply = ReplyStep(entries)
            yield reply
            entries = self._chat.entries
            if not (reply.finish and unanswered_calls(entries)):
                return
            self._used_tokens = reply.finish.prompt_tokens + reply.finish.output_tokens

    def _call_steps(self, call: ToolCall) -> Iterator[Step]:
        tool, arguments = self._toolbox.tools.get(call.name), parse_json(call.arguments.strip() or "{}")
        if not tool:
            yield CallStep(call, self._add_failure(call, f"There is no tool called {call.name}."))
            return
        if not isinstance(arguments, dict) or nesting(arguments) > MAX_NESTING:
            problem = f"The arguments must be a JSON object, at most {MAX_NESTING} levels deep."
            yield CallStep(call, self._add_failure(call, problem))
            return
        if not self._toolbox.is_allowed(tool):
            question = QuestionStep(tool, arguments)
            yield question
            if question.consent is Consent.NO:
                yield CallStep(call, self._add_failure(call, _REFUSED))
                return
            if question.consent is Consent.ALWAYS:
                self._toolbox.allow(tool)
        result = self._add_failure(call, _STOPPED)  # which stands if the user stops the call, or the program dies
        yield CallStep(call, result, partial(self._run, tool, arguments, result))

    def _add_failure(self, call: ToolCall, text: str) -> Entry:
        result = Entry("tool", text, tool=call.name, call_id=call.id, failed=True)
        self._chat.adopt([*self._chat.entries, result])
        return result

    def _run(self, tool: ServerTool, arguments: Json, result: Entry, reporter: Reporter) -> None:
        text, result.failed = self._toolbox.call(tool, arguments, reporter)
        whole = encodable(text) or "(The tool returned nothing.)"
        length = min(len(whole), _MAX_RESULT_CHARACTERS)
        try:
            length = self._fitting_length(whole[:length])
        finally:  # the result is kept even if the model is no longer there to count it
            result.text = whole[:length]
            if length < len(whole):
                result.text += f"\n[The result is cut here, after {length:,} of its {len(whole):,} characters.]"
        if length < len(whole):
            reporter.notice(
                f"The result of {tool.label} was cut to {length:,} of its {len(whole):,} characters. A result gets "
                f"half of the context that is left, and at most {_MAX_RESULT_CHARACTERS:,} characters."
            )

    def _fitting_length(self, text: str) -> int:
        """How much of a result to keep. One that filled the context would leave the model no room to answer."""
        if self._used_tokens is None:
            self._used_tokens = self._estimate_used_tokens()
        room = max((self._responder.context - self._used_tokens) // 2, _LEAST_RESULT_TOKENS)
        tokens = len(text.encode())  # no text has more tokens than bytes
        if tokens > _LEAST_RESULT_TOKENS:
            template_tokens = self._responder.count_tokens(".")
            while (tokens := self._responder.count_tokens(text) - template_tokens) > room:
                text = text[: int(len(text) * 0.95 * room / tokens)]
        self._used_tokens += tokens
        return len(text)

    def _estimate_used_tokens(self) -> int:
        """For /continue, where calls run before any reply has told how much of the context the chat takes."""
        turn = self._chat.turn(self._chat.entries, self._toolbox.definitions, is_saved=False)
        texts = [f"{tool.name} {tool.description} {json.dumps(tool.parameters)}" for tool in turn.tools]
        for message in turn.messages:
            texts += [part for part in message.parts if isinstance(part, str)]
            if message.calls:  # templates drop the thinking that led to an answer, and keep that which led to calls
                texts += [message.reasoning, *(call.arguments for call in message.calls)]
        pictures = turn.pictures[-MAX_PICTURES:] if self._responder.sees_pictures else []
        return self._responder.count_tokens("\n".join(texts)) + sum(map(self._responder.count_tokens, pictures))
