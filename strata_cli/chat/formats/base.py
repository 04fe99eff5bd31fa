"""What the parsers of all families share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strata_cli.chat.conversation import Json
from strata_cli.chat.families import Family
from strata_cli.chat.formats.scanner import Scanner, Step
from strata_cli.engine.output.parser import Parser
from strata_cli.engine.types.events import CallArguments, CallEnd, CallStart, Content, Reasoning, Text


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold."""

    family: Family
    tools: Mapping[str, Json] = field(default_factory=dict)  # each one's parameters
    opening: str = ""  # markup at the end of the prompt, which the reply goes on from
    one_call: bool = False
    forced_call: bool = False
    constrained: bool = False
    continues_answer: bool = False


class FamilyParser(Parser):
    def __init__(self, expected: Expectation) -> None:
        self.expected = expected
        self.scanner = Scanner()
        self.calls_started = 0
        self._tags = expected.family.tags
        self._events: list[Content] = []
        self._steps = self._read_all()
        self.feed(expected.opening)

    def read(self) -> Step[None]:
        raise NotImplementedError

    def _read_all(self) -> Step[None]:
        yield from self.read()
        while True:
            self.scanner.pending = ""  # whatever follows the end of the turn is dropped
            yield

    def keeps(self, control_token: str) -> bool:
        return control_token in self._tags

    def feed(self, text: str) -> list[Content]:
        self.scanner.pending += text
        next(self._steps)
        self.inside_tag = bool(self.scanner.pending.strip())
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Content]:
        self.scanner.closed = True
        return self.feed("")

    def answer(self, text: str) -> None:
        if text and not self.expected.forced_call:
            self._events.append(Text(text))

    def reason(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def start_call(self, name: str) -> None:
        self.calls_started += 1
        self._events.append(CallStart(name))

    def add_arguments(self, text: str) -> None:
        if text:
            self._events.append(CallArguments(text))

    def end_call(self) -> None:
        self._events.append(CallEnd())
        self.turn_over = self.expected.one_call
