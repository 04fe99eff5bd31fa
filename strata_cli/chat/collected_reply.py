"""Gathers a stream of events into a whole reply."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from strata_cli.engine.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Score,
    Text,
)


@dataclass
class WrittenCall:
    name: str
    arguments: str = ""
    whole: bool = False


@dataclass
class CollectedReply:
    text: str = ""
    reasoning: str = ""
    calls: list[WrittenCall] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish: Finish | None = None
    events: list[Event] = field(default_factory=list)

    def add(self, events: Iterable[Event]) -> "CollectedReply":
        for event in events:
            self.events.append(event)
            match event:
                case Text(text):
                    self.text += text
                case Reasoning(text):
                    self.reasoning += text
                case CallStart(name):
                    self.calls.append(WrittenCall(name))
                case CallArguments(text):
                    self.calls[-1].arguments += text
                case CallEnd():
                    self.calls[-1].whole = True
                case Score():
                    self.scores.append(event)
                case Finish():
                    self.finish = event
        return self
