"""Opens and closes a model's thinking for it, where its template has not."""

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.layout import layout

_TAIL = 256


class Opener:
    def __init__(self, format_: Format, thinking_prompt: str) -> None:
        """`thinking_prompt` is what the template makes of a first question when it is asked to think."""
        thoughts = format_.thoughts
        pairs = zip(thoughts.openers, thoughts.closers, strict=True) if thoughts else ()
        self._closers = {layout(opener).write(): layout(closer).write() for opener, closer in pairs}
        self._start, self._answer = format_.turn_start, layout(format_.answer).write()
        # A template that opens the thinking also decides when not to, such as after a tool's result.
        self._template_opens = bool(self._opened(thinking_prompt))

    def _opened(self, text: str) -> str:
        tail = text[-_TAIL:].rstrip()
        return next((opener for opener in self._closers if tail.endswith(opener.rstrip())), "")

    def _is_closed(self, text: str) -> bool:
        # Where a reply is a series of messages, the same tag ends the user's.
        ends = ((opener if self._start else "") + closer.strip() for opener, closer in self._closers.items())
        return text[-_TAIL:].rstrip().endswith(tuple(ends))

    def open(self, text: str, *, think: bool, constrained: bool, may_call: bool) -> tuple[str, str]:
        """The prompt, and the markup at its end that the reply goes on from."""
        if not self._closers:
            return text, ""
        if opened := self._opened(text):
            if think:
                return text, opened
            stem, begun = text + self._closers[opened], ""
        else:
            begun = next((mark for mark in (self._answer, self._start) if mark and text.endswith(mark)), "")
            stem, (opener, closer) = text.removesuffix(begun), next(iter(self._closers.items()))
            is_free = not (self._template_opens or self._is_closed(stem))
            if think and constrained and is_free:  # under a grammar the model couldn't open its thinking itself
                return stem + opener, opener
            if think and not constrained:
                return text, begun
            if is_free and (may_call or not self._start):
                stem += opener + closer
        if constrained:
            return stem, ""
        begun = (begun or self._start) if may_call else self._answer
        return stem + begun, begun

    def closings(self, opening: str, *, constrained: bool, may_call: bool) -> tuple[str, ...]:
        """What ends the thinking the first time, and what ends it if the model takes it up again."""
        if not self._closers:
            return ()
        closer = self._closers.get(opening) or next(iter(self._closers.values()))
        if constrained:
            return (closer.rstrip(),)
        if not may_call:
            return (closer + self._answer,)
        return (closer + self._start, closer + self._answer) if self._start else (closer,)
