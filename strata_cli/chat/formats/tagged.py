"""Replies with <think> before the answer and tags around calls."""

from strata_cli.chat.families import CALL_CLOSE, THINK_CLOSE, THINK_OPEN, CallSyntax
from strata_cli.chat.formats.base import FamilyParser
from strata_cli.chat.formats.json_calls import read_json_calls
from strata_cli.chat.formats.scanner import Step
from strata_cli.chat.formats.xml_calls import read_xml_call


class TaggedParser(FamilyParser):
    def read(self) -> Step[None]:
        scanner, expected = self.scanner, self.expected
        openers = expected.family.call_openers if expected.tools else ()
        # Blank space is held until it is clear that an answer follows it, and not just a tag.
        blank, opener = "", None
        if not expected.continues_answer and (expected.family.thinks or openers):
            blank = yield from scanner.spaces()
            if expected.family.thinks and (yield from scanner.match(THINK_OPEN)):
                blank, opener = "", (yield from self._read_thinking(() if expected.constrained else openers))
        # A model that was cut short may write the closing tag that it was heading for.
        strays = (THINK_OPEN, THINK_CLOSE) if self.thinking_was_cut and not expected.constrained else ()
        while not self.turn_over:
            opener = opener or (yield from scanner.match(*openers))
            if not opener:
                self.answer(blank if (yield from scanner.peek()) or not self.calls_started else "")
                blank, opener = "", (yield from scanner.until((*openers, *strays), self.answer))
                if not opener:
                    return
                if opener in strays:
                    opener = None
                    continue
            blank, opener = (yield from self._read_calls(blank + opener)), None

    def _read_thinking(self, openers: tuple[str, ...]) -> Step[str | None]:
        """Returns the tag that opens a call, if that is what ended the thinking."""
        self.thinking = True
        yield from self.scanner.spaces()
        end = yield from self.scanner.until(("\n" + THINK_CLOSE, THINK_CLOSE, *openers), self.reason)
        self.thinking = False
        if end in openers:
            return end
        yield from self.scanner.spaces()
        return None

    def _read_calls(self, opening: str) -> Step[str]:
        """Returns the blank space after them."""
        scanner, before = self.scanner, self.calls_started
        scanner.mark()
        yield from scanner.spaces()
        yield from (read_xml_call if self.expected.family.syntax is CallSyntax.XML else read_json_calls)(self)
        markup = scanner.release()
        if self.calls_started == before:
            self.answer(opening + markup)
            return ""
        if self.turn_over:
            return ""
        blank = yield from scanner.spaces()
        if (yield from scanner.match(CALL_CLOSE)):
            return (yield from scanner.spaces())
        if scanner.closed and CALL_CLOSE.startswith(scanner.pending):
            scanner.take(len(CALL_CLOSE))
        return blank
