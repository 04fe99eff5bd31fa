"""Turns a conversation into a request for the engine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.chat.conversation import Turn
from strata_cli.chat.formats.detection import format_of
from strata_cli.chat.formats.hermes import GENERIC
from strata_cli.chat.markup.call_checks import validator_of
from strata_cli.chat.markup.grammars import call_grammar, reply_grammar
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.markup.opening import Opener
from strata_cli.chat.markup.parser import Expectation, ReplyParser
from strata_cli.chat.prompt.escaping import Escaper
from strata_cli.chat.prompt.template import Template
from strata_cli.chat.prompt.template_messages import RESULT_CLOSE, RESULT_OPEN, MessageWriter
from strata_cli.engine.types.messages import PromptPart
from strata_cli.engine.types.request import Request, Thinking

WRAP_UP = "\n\nI have thought about this for long enough, and will answer now."

_RESERVED_ARGUMENTS = {"messages", "tools", "bos_token", "eos_token", "raise_exception", "strftime_now"}
_UNKNOWN_FORMAT = (
    "The chat template offers tools in a format that Strata doesn't know, so the model is asked for a generic one, "
    "and may call tools badly. --chat-template gives it another template."
)


@dataclass(frozen=True)
class Prompt:
    parts: list[PromptPart]
    opening: str  # the markup at its end that the reply goes on from


def _is_constrained(turn: Turn) -> bool:
    return turn.forces_call or turn.schema is not None or turn.grammar is not None


def _wants_thinking(turn: Turn) -> bool | None:
    """None leaves it to the template."""
    if turn.effort == "none" or turn.continues:
        return False
    asked = turn.template_arguments.get("enable_thinking")
    if turn.effort is None and isinstance(asked, bool):
        return asked
    return True if turn.effort or turn.thinking_budget else None


def _turn_ends(template: Template, special_tokens: Iterable[str]) -> tuple[str, ...]:
    """A plain template, such as a base model's, has no token to end a turn. There the user's next heading ends it."""
    between = template.between_turns
    if not between.strip() or any(token in between for token in special_tokens if token.strip()):
        return ()
    return (between.rstrip(), "\n" + between.strip()) if between.startswith("\n") else ()


def format_name_of(source: str) -> str:
    """How a model with this chat template writes its reasoning and calls."""
    try:
        return format_of(Template(source, "", "")).name
    except StrataError:
        return GENERIC.name


class Prompter:
    def __init__(self, template: Template, special_tokens: Mapping[str, int]) -> None:
        self._template, self.format = template, format_of(template)
        self.format_name = self.format.name
        self.notices = [_UNKNOWN_FORMAT] if template.shows_tools and not self.format.native else []  # to show at start
        thoughts = self.format.thoughts
        # Templates look for these in a message's text, whether or not they are tokens.
        tags = [layout(tag).write().strip() for tag in (*thoughts.openers, *thoughts.closers)] if thoughts else []
        self._escaper = Escaper({*special_tokens, *tags, RESULT_OPEN, RESULT_CLOSE})
        self._history = MessageWriter(template, self.format, self._escaper)
        self._opener = Opener(self.format, template.first_prompt(self._switches(think=True)))
        self._turn_ends = _turn_ends(template, special_tokens)

    def as_text(self, text: str) -> list[PromptPart]:
        """A user's text for a prompt that has no template. Nothing in it becomes a special token."""
        return self._escaper.parts(self._escaper.guard(text), ())

    def _switches(self, *, think: bool) -> dict[str, Any]:
        thoughts = self.format.thoughts
        return {"enable_thinking": think, **((thoughts.on if think else thoughts.off) if thoughts else {})}

    def _template_arguments(self, turn: Turn) -> dict[str, Any]:
        if reserved := turn.template_arguments.keys() & _RESERVED_ARGUMENTS:
            raise RequestError(f"chat_template_kwargs can't set {min(reserved)}, which Strata sets. Leave it out.")
        arguments: dict[str, Any] = self._escaper.guard(dict(turn.template_arguments))
        if turn.effort is not None:
            name = self.format.thoughts.effort_argument if self.format.thoughts else "reasoning_effort"
            arguments.pop("reasoning_effort", None)
            if effort := self._template.nearest_effort(turn.effort, name):
                arguments[name] = effort
        if (think := _wants_thinking(turn)) is None:
            return arguments
        switches = self._switches(think=think)
        return switches | arguments | {"enable_thinking": True} if think else arguments | switches

    def _render(self, turn: Turn) -> tuple[str, str]:
        """The template's text, and the part of the reply that is written already."""
        arguments, refusals = self._template_arguments(turn), []
        for messages, tools in self._history.write(turn.messages, turn.tools):
            earlier, begun = (messages[:-1], messages[-1]["content"]) if turn.continues else (messages, "")
            try:
                return self._template.render(earlier, arguments | ({"tools": tools} if tools else {})), begun
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def prompt(self, turn: Turn) -> Prompt:
        if turn.continues and _is_constrained(turn):
            raise RequestError(
                "A final assistant message can't be continued under a schema, a grammar or a forced call."
            )
        text, begun = self._render(turn)
        text, opening = self._opener.open(
            text,
            think=_wants_thinking(turn) is not False,
            constrained=_is_constrained(turn),
            may_call=bool(turn.callable_tools) and not turn.continues,
        )
        return Prompt(self._escaper.parts(text + begun, turn.pictures), opening)

    def expectation(self, turn: Turn, opening: str) -> Expectation:
        tools = {tool.name: replace(tool, description="") for tool in turn.callable_tools}
        return Expectation(
            self.format,
            tools,
            frozenset(tool.name for tool in (*turn.tools, *turn.loaded_tools)).difference(tools),
            opening,
            one_call=turn.named_tool is not None or not turn.parallel_calls,
            forced_call=turn.forces_call,
            constrained=_is_constrained(turn),
            continues_answer=turn.continues,
        )

    def request(self, turn: Turn, prompt: Prompt, tokens: list[int]) -> Request:
        tools, constrained = turn.callable_tools, _is_constrained(turn)
        closings = self._opener.closings(prompt.opening, constrained=constrained, may_call=bool(tools))
        after_thinking = constrained and bool(prompt.opening)
        # Under a reply's grammar, only a call that breaks out of the thinking needs one of its own.
        guided = tools and (after_thinking or not constrained)
        enforced = [tool for tool in tools if tool.strict or constrained]
        for tool in tools:
            if tool.strict:
                validator_of(tool)  # refuses a schema that no call could be checked against
        return Request(
            prompt=tokens,
            max_tokens=turn.max_tokens,
            min_tokens=turn.min_tokens,
            stops=turn.stops,
            turn_ends=() if constrained or turn.ignore_eos else self._turn_ends,
            stop_tokens=turn.stop_tokens,
            sampling=turn.sampling,
            ignore_eos=turn.ignore_eos and not constrained,
            logprobs=turn.logprobs,
            parser=partial(ReplyParser, self.expectation(turn, prompt.opening)),
            thinking=Thinking(turn.thinking_budget, WRAP_UP, closings) if closings else None,
            grammar=reply_grammar(self.format, turn, after_thinking=after_thinking) if constrained else None,
            call_grammar=call_grammar(self.format.calls, tools, enforced) if guided else None,
            pictures=turn.pictures,
            streamed=turn.streamed,
            cache_scope=turn.cache_scope,
        )
