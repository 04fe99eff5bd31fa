"""Harmony, which gpt-oss speaks: a reply is a series of messages, each with a header that says what it is."""

import re

from strata_cli.chat.families import CHANNEL, END, MESSAGE, START
from strata_cli.chat.formats.base import FamilyParser
from strata_cli.chat.formats.json_calls import TOOL_NAME, read_arguments
from strata_cli.chat.formats.scanner import Step

_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({TOOL_NAME.pattern})")
_HEADER_STARTS = (START, CHANNEL, MESSAGE, " to=")


class HarmonyParser(FamilyParser):
    def read(self) -> Step[None]:
        scanner = self.scanner
        while not self.turn_over and (yield from scanner.peek()):
            start = yield from scanner.match(*_HEADER_STARTS)
            if not start:  # a model that skips the header is answering
                yield from scanner.until((END,), self.answer)
                continue
            header = [start]
            if start != MESSAGE and not (yield from scanner.until((MESSAGE,), header.append)):
                return
            yield from self._read_message("".join(header))

    def _read_message(self, header: str) -> Step[None]:
        scanner, recipient = self.scanner, _RECIPIENT.search(header)
        if recipient and self.expected.tools:
            blank = yield from scanner.spaces()
            if (yield from scanner.peek()) == "{":
                yield from read_arguments(self, recipient[1])
                if not self.turn_over:
                    yield from scanner.until((END,), lambda _: None)
                return
            self.answer(blank)
        self.thinking = f"{CHANNEL}analysis" in header and not recipient
        yield from scanner.until((END,), self.reason if self.thinking else self.answer)
        self.thinking = False
