"""Divides a reply into reasoning, answer and calls as it is written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.call_checks import fits_schema, holds_markup, repeats_a_key
from strata_cli.chat.markup.code_spans import CodeSpans
from strata_cli.chat.markup.format import Format, OpenCall
from strata_cli.chat.markup.json_arguments import read_name_behind
from strata_cli.chat.markup.layout import Found, Layout, exactly, layout
from strata_cli.chat.markup.scanner import Scanner, Sink, Step
from strata_cli.engine.output.parser import Parser
from strata_cli.engine.types.events import CallArguments, CallEnd, CallStart, Content, Reasoning, Text

NO_TOOLS_NOW = "(No tool can be called now, so I will answer in words.)"

_CONTROL_TOKEN = re.compile(r"\s*<\|\w+\|>")
_LINE_BREAKS = re.compile(r"\n{0,4}")


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold."""

    format: Format
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that can be called
    withheld: frozenset[str] = frozenset()  # the prompt lists these too, but a call of one is never shown
    opening: str = ""  # markup at the end of the prompt, which the reply goes on from
    one_call: bool = False
    forced_call: bool = False
    constrained: bool = False  # a grammar holds the whole reply
    continues_answer: bool = False


@dataclass(frozen=True)
class _Watch:
    """The ways in which a call can begin at some place."""

    sure: Sequence[Layout] = ()  # a call, whatever tool it names
    tentative: Sequence[Layout] = ()  # a call only if it names a real tool
    commitments: Sequence[Layout] = ()  # the starts of the sure ones, after which the text is no longer a mention


def _layouts(texts: Sequence[str]) -> list[Layout]:
    return [layout(text) for text in texts if text]


class ReplyParser(Parser):
    def __init__(self, expected: Expectation) -> None:
        self._expected, self._format, self._calls = expected, expected.format, expected.format.calls
        self.markup = self._format.markup
        thoughts = self._format.thoughts
        self._thought_openers = _layouts([text.rstrip() for text in thoughts.openers] if thoughts else ())
        self._thought_closers = _layouts([text.rstrip() for text in thoughts.closers] if thoughts else ())
        self._thoughts_repeat = bool(thoughts and thoughts.repeats)
        self._scanner, self._code, self._watch = Scanner(), CodeSpans(), _Watch()
        # Blank space is held until it is clear that an answer follows it, and not just a tag.
        holds = not expected.continues_answer and (thoughts or expected.tools or expected.withheld)
        self._blank: str | None = "" if holds else None
        self._events: list[Content] = []
        self._arguments: list[str] = []  # of the call that is being read
        self._held_brace = ""
        self._has_output = expected.continues_answer  # an answer's text, or a call
        self._was_redirected = False
        self._steps = self._read_all()
        self.feed(expected.opening)

    def keeps(self, control_token: str) -> bool:
        return control_token in self.markup

    def feed(self, text: str) -> list[Content]:
        self._scanner.feed(text)
        next(self._steps)
        self.inside_tag = bool(self._scanner.pending.strip())
        events, self._events = self._events, []
        return events

    def finish(self, *, was_cut: bool = False) -> list[Content]:
        self._scanner.has_ended, self._scanner.was_cut = True, was_cut
        return self.feed("")

    def note_overruled(self) -> None:
        self._scanner.overruled += 1

    def call_opened_by(self, piece: str) -> str | None:
        held = self._scanner.pending
        if not held or self._code.inside:
            return None
        text = held + piece
        for opening in (*self._watch.commitments, *self._watch.tentative):
            start = opening.find(text)
            found = None if start is None or start > len(held) else opening.match(text[start:])
            if found and (opening in self._watch.commitments or found.fields.get("name") in self._expected.tools):
                return held[start:]
        return None

    def _reason(self, text: str) -> None:
        self._code.feed(text)
        if text:
            self._events.append(Reasoning(text))

    def _answer(self, text: str) -> None:
        self._code.feed(text)
        if self._blank is not None and not text.strip():
            self._blank += text
            return
        text, self._blank = (self._blank or "") + text, None
        if self._expected.constrained and self.calls_read:
            self._end_turn()
        elif text and not self._expected.forced_call:
            self._events.append(Text(text))
            if not text.isspace():
                self._has_output, self.call_is_broken = True, False

    def _add_arguments(self, text: str) -> None:
        """A last brace waits until the call is known to be whole: some clients run any call whose arguments parse."""
        if not text:
            return
        self._arguments.append(text)
        body = text.removesuffix("}")
        ready, self._held_brace = self._held_brace + body, text[len(body) :]
        if ready:
            self._events.append(CallArguments(ready))

    def _end_turn(self) -> None:
        self.turn_over = self.turn_over or not self._scanner.has_ended  # an ended reply has its finish reason already

    def _read_all(self) -> Step[None]:
        yield from self._read_start()
        if self._expected.constrained and not (self._expected.forced_call or self.called_while_thinking):
            yield from self._read_shaped_answer()
        yield from self._read_answer()
        while True:
            self._scanner.discard()  # whatever follows the end of the turn is dropped
            yield

    def _read_start(self) -> Step[None]:
        if self._blank is None or not self._thought_openers:
            return
        scanner = self._scanner
        while (yield from scanner.peek()).isspace():
            self._answer(scanner.take(1))
        # Some models mark a reply with no thinking by the closing tag alone.
        if found := (yield from scanner.match(*self._thought_openers, *self._thought_closers)):
            self._blank = ""
            yield from self._read_thinking() if found.layout in self._thought_openers else scanner.skip_spaces()

    def _watch_for(self, *, thinking: bool) -> _Watch:
        calls, expected = self._calls, self._expected
        if not expected.tools and not expected.withheld:
            return _Watch()
        if thinking:
            return _Watch(tentative=calls.openings(calls.openers))
        commitments, weak = calls.commitments, calls.openings(calls.weak_openers)
        return _Watch(calls.openings(calls.openers), weak, commitments) if expected.tools else _Watch(commitments, weak)

    def _is_call(self, found: Found) -> bool:
        name = found.fields.get("name")
        is_known = name in self._expected.tools or name in self._expected.withheld
        return not self._code.inside and (found.layout in self._watch.sure or is_known)

    def _ends_in_markup(self) -> bool:
        """Whether what is left at the reply's end is the start of a call or of a header, and not text."""
        rest, watch = self._scanner.pending, self._watch
        is_withheld = not self._expected.tools and len(rest.strip()) > 1 and self._scanner.ends_inside(watch.sure)
        is_call = is_withheld or any(start.match(rest) for start in watch.commitments)
        return self._scanner.closed and ((is_call and not self._code.inside) or bool(_CONTROL_TOKEN.match(rest)))

    def _ends_in_broken_call(self) -> bool:
        """Whether the markup at the reply's end begins a call that the caller must be told of."""
        rest, watch = self._scanner.pending, self._watch
        if self._expected.tools and any(start.match(rest) for start in watch.commitments):
            return True
        may_begin_answer = layout(self._format.answer).write().startswith(rest)
        return not self._has_output and not may_begin_answer and self._scanner.ends_inside(watch.sure)

    def _read_text(self, sink: Sink, markers: Sequence[Layout]) -> Step[Found | None]:
        """Passes text to `sink` up to a marker or a call's head, which it reads and returns. None at the end."""
        scanner, openings = self._scanner, [*self._watch.sure, *self._watch.tentative]
        while found := (yield from scanner.until([*openings, *markers], sink)):
            if self.turn_over or (found.layout in markers and scanner.ends_inside(openings)):
                break
            if found.layout in markers or self._is_call(found):
                scanner.take(found.size)
                self._code = CodeSpans()
                return found
            sink(scanner.take(1))
        if not self._ends_in_markup():
            sink(scanner.pending)
        elif self._ends_in_broken_call():
            self.call_is_broken = True
        scanner.pending = ""
        return None

    def _read_thinking(self) -> Step[None]:
        scanner, self.thinking, self._watch = self._scanner, True, self._watch_for(thinking=True)
        yield from scanner.skip_spaces()
        if (yield from scanner.match(*self._thought_openers)):  # the model repeats the prompt's opening tag
            yield from scanner.skip_spaces()
        ends = self._thought_closers + ([] if self._expected.constrained else _layouts([self._format.answer]))
        found = yield from self._read_text(self._reason, ends)
        self.thinking, self._watch = False, _Watch()
        if found and found.layout not in ends:
            self.called_while_thinking = True
            yield from self._read_calls(found)
        elif self._expected.constrained:
            yield from scanner.run(_LINE_BREAKS)
        else:
            yield from scanner.skip_spaces()

    def _read_shaped_answer(self) -> Step[None]:
        """Under a schema or a grammar, a reply that doesn't begin with a call is all answer, whatever it spells."""
        scanner, self._watch = self._scanner, self._watch_for(thinking=False)
        openings = [*self._watch.sure, *self._watch.tentative] if self._expected.tools else []
        if (found := (yield from scanner.sees(*openings))) and self._is_call(found):
            return
        yield from scanner.match(layout(self._format.answer))
        if not self._ends_in_markup():
            yield from scanner.until((), self._answer)

    def _markers(self) -> list[Layout]:
        markers = _layouts([*self._format.enders, self._format.answer, *self._format.skipped])
        # A model that was cut short may write the closing tag that it was heading for.
        if self._thoughts_repeat or self.thinking_was_cut or self.called_while_thinking:
            closers = self._format.thoughts.closers if self._format.thoughts else ()
            return [*self._thought_openers, *markers, *_layouts([text.strip() for text in closers])]
        return markers

    def _read_answer(self) -> Step[None]:
        while not self.turn_over:
            markers, self._watch = self._markers(), self._watch_for(thinking=False)
            if not (found := (yield from self._read_text(self._answer, markers))):
                break
            self._blank = self._blank and ""
            if found.layout not in markers:
                yield from self._read_calls(found)
            elif found.layout in _layouts(self._format.enders):
                self._end_turn()
                return
            elif found.layout in self._thought_openers and self._thoughts_repeat and self.may_think:
                yield from self._read_thinking()
        if self._blank and not self.calls_read and not self.turn_over:
            blank, self._blank = self._blank, None
            self._answer(blank)

    def _read_calls(self, head: Found) -> Step[None]:
        """Reads a run of calls and its closing tag. `head` is that of the first call, and has been read."""
        found: Found | None = head
        self._blank = ""
        while found:
            self._watch = _Watch()
            if not self._expected.tools:
                return (yield from self._pass_over_withheld_call())
            name = found.fields.get("name") or (yield from read_name_behind(self._scanner))
            if name and self._expected.withheld and name not in self._expected.tools:
                return (yield from self._pass_over_withheld_call())
            self.call_is_broken, found = True, None
            if name:
                found = yield from self._read_call(self._expected.tools.get(name) or Tool(name))
            if self.call_is_broken or self._expected.one_call:
                return self._drop_the_rest()
        return None

    def _drop_the_rest(self) -> None:
        self._end_turn()
        self._scanner.discard()

    def _pass_over_withheld_call(self) -> Step[None]:
        """Ends the turn. If that would leave the reply empty, it tells the model, once, to answer instead."""
        self.call_is_broken = not self._has_output
        if self._has_output or self._was_redirected or self._expected.constrained:
            return self._drop_the_rest()
        thoughts, self._was_redirected = self._format.thoughts, True
        is_inside_a_part = self.called_while_thinking or self._format.turn_start
        closer = layout(thoughts.closers[0]).write() if thoughts and is_inside_a_part else "\n\n"
        self.interjection = f"\n\n{NO_TOOLS_NOW}{closer}{layout(self._format.answer).write()}"
        yield from self._scanner.until([exactly(NO_TOOLS_NOW)], lambda _: None)
        if not (yield from self._scanner.match(exactly(NO_TOOLS_NOW))):
            return self._drop_the_rest()
        return (yield from self._scanner.skip_spaces())

    def _read_call(self, tool: Tool) -> Step[Found | None]:
        """Clears `call_is_broken` if the call is whole. Returns the head of the next one, if that has been read."""
        expected, raw_endings = self._expected, self._calls.arguments.raw_endings
        self._events.append(CallStart(tool.client_name or tool.name))
        self._arguments, self._has_output = [], True
        is_enforced = tool.strict or expected.constrained
        call = OpenCall(tool, self._scanner, self._add_arguments, self._calls, self._format.enders, is_enforced)
        is_read = yield from self._calls.arguments.read(call)
        self.calls_read += 1
        if not is_read or not self._can_be_trusted("".join(self._arguments), tool):
            return None
        if not raw_endings:
            self._end_call()
            return None if expected.one_call else (yield from self._read_to_next_call())
        found = yield from self._read_to_next_call()
        if found or not (yield from self._sees_before_next_call(raw_endings)):
            self._end_call()
        return found

    def _can_be_trusted(self, arguments: str, tool: Tool) -> bool:
        calls = self._calls
        if calls.arguments.raw_endings:
            if repeats_a_key(arguments):
                return False
            # A grammar for the whole reply takes the end of an example call for the real end, and stops the model.
            if self._expected.constrained and holds_markup(arguments, calls.every_opening):
                return False
        return not tool.strict or fits_schema(arguments, tool)

    def _end_call(self) -> None:
        self._events += [CallArguments(self._held_brace), CallEnd()]
        self._held_brace, self.call_is_broken = "", False

    def _sees_before_next_call(self, markup: Sequence[Layout]) -> Step[bool]:
        """Whether `markup` comes before the next call or the turn's end. The text is left unread."""
        scanner, self._watch, pieces = self._scanner, self._watch_for(thinking=False), list[str]()
        openings = [*self._watch.sure, *self._watch.tentative]

        def hold(text: str) -> None:
            self._code.feed(text)
            pieces.append(text)

        while found := (yield from scanner.until([*markup, *openings, *_layouts(self._format.enders)], hold)):
            if found.layout not in openings or self._is_call(found):
                break
            hold(scanner.take(1))
        scanner.put_back("".join(pieces))
        self._code = CodeSpans()
        return found is not None and found.layout in markup

    def _read_to_next_call(self) -> Step[Found | None]:
        """Skips the tags that close a call. Returns the next call's head, if one follows at once."""
        calls, scanner = self._calls, self._scanner
        self._watch = _Watch(calls.openings(calls.onward_leads), (), calls.onward_commitments)
        remnants = [layout("·" + text) for text in (calls.tail, calls.closer, *calls.remnants, "}") if text]
        while (found := (yield from scanner.match(*self._watch.sure, *remnants))) and found.layout in remnants:
            pass
        if not found and scanner.ends_inside([*self._watch.sure, *remnants]):
            scanner.pending = ""
        return found
