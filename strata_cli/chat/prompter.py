"""Turns a conversation into a request for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.chat.conversation import Turn
from strata_cli.chat.escaping import Escaper
from strata_cli.chat.families import (
    CHANNEL,
    END,
    MESSAGE,
    RESULT_CLOSE,
    RESULT_OPEN,
    START,
    THINK_CLOSE,
    THINK_OPEN,
    CallSyntax,
    family_of,
)
from strata_cli.chat.formats.base import Expectation, FamilyParser
from strata_cli.chat.formats.harmony import HarmonyParser
from strata_cli.chat.formats.tagged import TaggedParser
from strata_cli.chat.grammars import GrammarWriter
from strata_cli.chat.history import HistoryWriter
from strata_cli.chat.template import Template
from strata_cli.engine.types.messages import PromptPart
from strata_cli.engine.types.request import Request, Thinking

WRAP_UP = "\n\nI have thought about this for long enough, and will answer now."

_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
_NEXT_MESSAGE = f"{END}{START}assistant"
_FINAL = f"{CHANNEL}final{MESSAGE}"
_RESERVED_ARGUMENTS = ("messages", "tools", "bos_token", "eos_token", "raise_exception", "strftime_now")


@dataclass(frozen=True)
class Prompt:
    parts: list[PromptPart]
    opening: str  # the markup at its end that the reply goes on from


def make_parser(expected: Expectation) -> FamilyParser:
    return (HarmonyParser if expected.family.syntax is CallSyntax.HARMONY else TaggedParser)(expected)


def _is_constrained(turn: Turn) -> bool:
    return turn.forces_call or turn.schema is not None or turn.grammar is not None


def format_name_of(source: str) -> str:
    """How a model with this chat template writes its reasoning and calls."""
    return family_of(source).name


class Prompter:
    def __init__(self, template: Template, special_tokens: Mapping[str, int]) -> None:
        self._template, self._special_tokens = template, special_tokens
        self.family = family_of(template.source)
        self.format_name = self.family.name
        self.notices: list[str] = []  # for the user to see at start
        if template.shows_tools and not self.family.trained_on_template:
            self.notices.append(
                "The chat template offers tools in a format that Strata doesn't know, so the model is asked for a "
                "generic one, and may call tools badly. --chat-template gives it another template."
            )
        self._harmony = self.family.syntax is CallSyntax.HARMONY
        markup = {*self.family.tags, RESULT_OPEN, RESULT_CLOSE} if self.family.trained_on_template else self.family.tags
        self._escaper = Escaper({*special_tokens, *markup})
        self._history = HistoryWriter(template, self.family, self._escaper)
        opening = template.turn_opening.lstrip()
        self._turn_token = next(
            (token for text, token in special_tokens.items() if text and opening.startswith(text)), None
        )

    def _template_arguments(self, turn: Turn) -> dict[str, Any]:
        arguments: dict[str, Any] = self._escaper.guard(dict(turn.template_arguments))
        for name in _RESERVED_ARGUMENTS:
            arguments.pop(name, None)
        if turn.effort is not None or turn.continues:
            arguments["enable_thinking"] = turn.effort != "none" and not turn.continues
        if turn.effort is not None:
            arguments.pop("reasoning_effort", None)
            if effort := self._template.nearest_effort(turn.effort):
                arguments["reasoning_effort"] = effort
        return arguments

    def _open_harmony(self, turn: Turn, *, think: bool) -> str:
        # A grammar starts where a message of thinking has ended, so there always is one, if only an empty one.
        if _is_constrained(turn):
            return _ANALYSIS if think else _ANALYSIS + END
        if think:
            return ""
        return _ANALYSIS + _NEXT_MESSAGE if turn.callable_tools and not turn.continues else _FINAL

    def _open_tagged(self, turn: Turn, text: str, *, think: bool) -> tuple[str, str]:
        """What to add to the template's text, and the opening."""
        tail = text[-64:].rstrip()
        if not self.family.thinks or tail.endswith(THINK_CLOSE):
            return "", ""
        opened = tail.endswith(THINK_OPEN)
        addition = "" if opened else f"{THINK_OPEN}\n"
        if not think:
            return f"{addition}\n{THINK_CLOSE}\n\n", ""
        # Under a grammar the model couldn't open its thinking itself.
        return (addition, THINK_OPEN) if opened or _is_constrained(turn) else ("", "")

    def prompt(self, turn: Turn) -> Prompt:
        if turn.continues and _is_constrained(turn):
            raise RequestError(
                "A final assistant message can't be continued under a schema, a grammar or a forced call."
            )
        messages, tools = self._history.write(turn.messages, turn.tools)
        begun = messages.pop()["content"] if turn.continues else ""
        arguments = self._template_arguments(turn) | ({"tools": tools} if tools else {})
        text = self._template.render(messages, arguments)
        think = turn.effort != "none" and not turn.continues
        if self._harmony:
            addition = opening = self._open_harmony(turn, think=think)
        else:
            addition, opening = self._open_tagged(turn, text, think=think)
        return Prompt(self._escaper.parts(text + addition + begun, turn.pictures), opening)

    def _thinking(self, turn: Turn) -> Thinking | None:
        if not self.family.thinks:
            return None
        if _is_constrained(turn):
            # Opening a call would end the thinking behind the grammar's back, so it closes the thinking instead.
            openers = frozenset(self._special_tokens[t] for t in self.family.call_openers if t in self._special_tokens)
            return Thinking(turn.thinking_budget, WRAP_UP, (END if self._harmony else f"\n{THINK_CLOSE}",), openers)
        if not self._harmony:
            return Thinking(turn.thinking_budget, WRAP_UP, (f"\n{THINK_CLOSE}\n\n",))
        free_to_call = (_NEXT_MESSAGE,) if turn.callable_tools else ()
        return Thinking(turn.thinking_budget, WRAP_UP, (*free_to_call, _NEXT_MESSAGE + _FINAL))

    def expectation(self, turn: Turn, opening: str) -> Expectation:
        return Expectation(
            self.family,
            {tool.name: tool.parameters for tool in turn.callable_tools},
            opening,
            one_call=turn.named_tool is not None or not turn.parallel_calls,
            forced_call=turn.forces_call,
            constrained=_is_constrained(turn),
            continues_answer=turn.continues,
        )

    def request(self, turn: Turn, prompt: Prompt, tokens: list[int]) -> Request:
        expected, grammar = self.expectation(turn, prompt.opening), None
        if expected.constrained:
            grammar = GrammarWriter(self.family, self._special_tokens).write(
                None if turn.forces_call else turn.grammar or turn.schema,
                turn.callable_tools,
                several=not expected.one_call,
                after_thinking=bool(prompt.opening),
            )
        return Request(
            prompt=tokens,
            max_tokens=turn.max_tokens,
            stops=turn.stops,
            sampling=turn.sampling,
            ignore_eos=turn.ignore_eos and not grammar,
            logprobs=turn.logprobs,
            parser=partial(make_parser, expected),
            thinking=self._thinking(turn),
            grammar=grammar,
            pictures=turn.pictures,
            turn_token=self._turn_token,
            streamed=turn.streamed,
        )
