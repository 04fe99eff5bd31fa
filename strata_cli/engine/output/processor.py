"""Turns tokens into events, and decides why a reply ended: bytes, then UTF-8, then the parser, then the stops."""

import codecs
from collections.abc import Iterable

from strata_cli.engine.output.parser import Parser
from strata_cli.engine.output.stops import StopMatcher
from strata_cli.engine.types.events import CallEnd, Content, FinishReason, Text


class OutputProcessor:
    def __init__(self, stops: Iterable[str], parser: Parser, turn_ends: Iterable[str] = ()) -> None:
        self.parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_strings = frozenset(stops)
        self._stops = StopMatcher(self._stop_strings.union(turn_ends))
        self._has_whole_call = False
        self.heeds_stops = True

    @property
    def is_over(self) -> bool:
        return self._stops.matched is not None or self.parser.turn_over or self.parser.reached_limit

    @property
    def at_boundary(self) -> bool:
        """Whether text can be put in here without splitting a character or a tag."""
        return not self._decoder.getstate()[0] and not self.parser.inside_tag

    def call_opened_by(self, piece: bytes) -> str | None:
        return None if self._decoder.getstate()[0] else self.parser.call_opened_by(piece.decode(errors="ignore"))

    def feed(self, piece: bytes) -> list[Content]:
        return self._match(self.parser.feed(self._decoder.decode(piece)))

    def _match(self, parsed: list[Content]) -> list[Content]:
        events: list[Content] = []
        for event in parsed:
            if self._stops.matched is not None:
                break
            text = self._stops.feed(event.text, self.heeds_stops) if isinstance(event, Text) else self._stops.flush()
            if text:
                events.append(Text(text))
            if not isinstance(event, Text):
                events.append(event)
                self._has_whole_call |= isinstance(event, CallEnd)
        return events

    def finish(self, cause: FinishReason) -> tuple[list[Content], FinishReason, str | None]:
        """Releases what was held back, which may itself complete a stop, and only then settles the reason."""
        events = self._match(self.parser.feed(self._decoder.decode(b"", final=True)))
        events += self._match(self.parser.finish(was_cut=cause is not FinishReason.END_OF_TURN))
        if held := self._stops.flush():
            events.append(Text(held))
        if cause in (FinishReason.CANCELLED, FinishReason.FAILED):
            return events, cause, None
        if self._stops.matched in self._stop_strings:
            return events, FinishReason.STOP_STRING, self._stops.matched
        if self._stops.matched is not None:
            cause = FinishReason.END_OF_TURN
        if self.parser.reached_limit:
            return events, FinishReason.MAX_TOKENS, None
        if self.parser.call_is_broken and (self.parser.turn_over or cause is FinishReason.END_OF_TURN):
            return events, FinishReason.BROKEN_CALL, None
        if self._has_whole_call and (self.parser.turn_over or cause is FinishReason.END_OF_TURN):
            return events, FinishReason.TOOL_CALLS, None
        return events, cause, None
