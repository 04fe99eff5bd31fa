"""The description of a format. Its strings are layouts (see layout.py). Of several, Strata writes the first."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.layout import Layout, layout
from strata_cli.chat.markup.rules import Rules
from strata_cli.chat.markup.scanner import Scanner, Sink, Step

_FIRST_OF_A_HEAD = re.compile(r'.*?(?:\{name\}|["\w])', re.DOTALL)
_UP_TO_THE_NAME = re.compile(r".*?\{name\}", re.DOTALL)


@dataclass(frozen=True)
class OpenCall:
    tool: Tool
    scanner: Scanner
    emit: Sink  # takes more of the arguments, as JSON text
    calls: "Calls"
    enders: Sequence[str]  # of the turn
    is_enforced: bool  # a grammar holds the arguments to the tool's schema


class Arguments(ABC):
    """A way to write what follows a call's head."""

    @property
    def raw_endings(self) -> Sequence[Layout]:
        """End markers of values, if the format escapes nothing. One found after a call shows that a value was cut."""
        return ()

    @abstractmethod
    def beginnings(self) -> tuple[str, ...]:
        """The ways in which arguments can begin. A head opens a call only if one of these follows it."""

    @abstractmethod
    def read(self, call: OpenCall) -> Step[bool]:
        """Returns whether the call is whole."""

    @abstractmethod
    def write(self, arguments: Json) -> str: ...

    @abstractmethod
    def exact(self, rules: Rules, tool: Tool, calls: "Calls") -> str:
        """A grammar for arguments that fit the tool's schema."""

    @abstractmethod
    def loose(self, rules: Rules, calls: "Calls") -> str:
        """A grammar for any arguments that `read` accepts."""


@dataclass(frozen=True, kw_only=True)
class Calls:
    """A call is an opener, a head with the name, arguments, a tail and a closer."""

    openers: tuple[str, ...] = ()
    weak_openers: tuple[str, ...] = ()  # these could be prose, so they count only before a real tool's name
    heads: tuple[str, ...]
    nameless_head: str = ""  # where the arguments may come before the name
    arguments: Arguments
    tail: str = ""
    closer: str = ""
    remnants: tuple[str, ...] = ()  # dropped after a call, as the tail and the closer are
    between: str = ""
    continuations: tuple[str, ...] = ()  # after a call, these lead to another head, as `between` does in a list
    listed: bool = False  # parallel calls share one opener and one closer
    parallel: bool = True
    call_id: str = "call{number:05d}"  # in the history. Mistral's templates refuse any but nine characters.

    @property
    def opener(self) -> str:
        return (self.openers or self.weak_openers)[0]

    @property
    def onward_leads(self) -> list[str]:
        return ["·" + lead for lead in ((self.between,) if self.listed else ()) + self.continuations]

    def openings(self, leads: Sequence[str]) -> list[Layout]:
        """Each way to begin a call after one of the leads."""
        named = [f"{head}¦{beginning}" for head in self.heads for beginning in self.arguments.beginnings()]
        return [layout(lead + head) for lead in leads for head in (*named, self.nameless_head) if head]

    @property
    def every_opening(self) -> list[Layout]:
        return self.openings([*self.openers, *self.weak_openers, *self.onward_leads])

    def _starts(self, leads: Sequence[str], start: re.Pattern[str]) -> list[Layout]:
        heads = [re.sub(option, "", head) for head in self.heads for option in ("[«»]", "«.*?»")]
        starts = dict.fromkeys(match[0] for head in heads if (match := start.match(head)))
        return [layout(lead + start) for lead in leads for start in starts]

    @property
    def commitments(self) -> list[Layout]:
        """Each opener with the start of a head: the shortest text that is a call and not a mention of the tag."""
        return self._starts(self.openers, _FIRST_OF_A_HEAD)

    @property
    def onward_commitments(self) -> list[Layout]:
        """The same for a later call. These run up to the name, since a head may begin as the closer does."""
        return self._starts(self.onward_leads, _UP_TO_THE_NAME)

    def write(self, calls: Sequence[Json]) -> str:
        """Each call is {"name": …, "arguments": {…}}."""
        written = []
        for number, call in enumerate(calls):
            opener = "" if self.listed and number > 0 else self.opener
            closer = "" if self.listed and number < len(calls) - 1 else self.closer
            head = layout(opener + self.heads[0]).write(name=call["name"], recipient=call["name"], id=str(number))
            written.append(head + self.arguments.write(call["arguments"]) + layout(self.tail + closer).write())
        return layout(self.between).write().join(written)


@dataclass(frozen=True, kw_only=True)
class Thoughts:
    openers: tuple[str, ...]
    closers: tuple[str, ...]  # one for each opener, though any of them ends the thinking
    repeats: bool = False  # they can begin anywhere in a reply, and not only at its start
    on: Mapping[str, Any] = field(default_factory=dict)  # template arguments, besides enable_thinking
    off: Mapping[str, Any] = field(default_factory=dict)
    effort_argument: str = "reasoning_effort"


THINK = Thoughts(openers=("<think>\n",), closers=("\n</think>\n\n",))


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    calls: Calls
    thoughts: Thoughts | None = None  # if None, the template's text shows whether and how the model thinks
    turn_start: str = ""  # where a reply is a series of messages, what each begins with
    answer: str = ""  # comes before the answer's text
    skipped: tuple[str, ...] = ()  # markup that holds nothing for the client
    enders: tuple[str, ...] = ()  # end the turn, though a file may not mark them as end tokens
    signs: tuple[str, ...] = ()  # a template that shows no calls is of this format if it holds all of these
    native: bool = True  # if not, the template's own way with tools is one that Strata can't read

    @property
    def markup(self) -> str:
        """Holds the spelling of every token that the format gives a meaning to."""
        calls, thoughts = self.calls, (*self.thoughts.openers, *self.thoughts.closers) if self.thoughts else ()
        example = calls.write([{"name": "a", "arguments": {"key": "value"}}] * 2)
        others = (*calls.openers, *calls.weak_openers, *calls.heads, *calls.remnants, *self.skipped, *self.enders)
        return "\n".join((example, self.turn_start, self.answer, *thoughts, *others))
