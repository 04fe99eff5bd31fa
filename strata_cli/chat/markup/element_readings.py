"""Decides where raw values end, when markup turns up inside one.

Nothing is escaped in a raw value, so a tag in it may be the value's own text, or show that the model left out an end
tag. Only the rest of the reply can tell. It is read in each of three ways, and a call is whole only if the best
readings agree. Here the first `</parameter>` is text, since nothing that can follow a value comes after it:

    <parameter=text>
    <parameter>fast</parameter> and more
    </parameter>
    </function>
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from strata_cli.chat.markup.layout import Found, Layout, exactly

_LONGEST_GAP = 512  # characters from one call's finish to the start of the next


@dataclass(frozen=True)
class Tags:
    start: Layout  # of an element
    end: str
    padding: str
    finishes: Sequence[Layout]  # of the call
    after_finish: Layout  # what stands between a finish and the next call, or the reply's end
    call_openings: Sequence[Layout]


@dataclass(frozen=True)
class Keys:
    seen: Collection[str]  # that of the value which is being read is among them
    declared: Collection[str]
    required: Collection[str]


@dataclass(frozen=True)
class Reading:
    rest_of_value: str
    elements: Sequence[tuple[Found, str]]  # the start tag and the value of each that follows
    size: int  # of the text, up to and including the call's finish


class _Way(Enum):
    NESTED = auto()  # a start tag inside a value is text, and so is the end tag that matches it
    FLAT = auto()  # a start tag inside a value is text
    LENIENT = auto()  # an end tag, or its padding, may be missing


@dataclass(frozen=True)
class _Mark:
    """An end tag, a start tag or a finish; or an end tag together with the start tag or finish that follows it."""

    start: int
    stop: int
    closes: bool
    opens: Found | None
    finishes: bool
    may_be_last: bool = False  # no value ends between it and the next call
    is_before_a_call: bool = False
    is_at_a_boundary: bool = False  # the next call, or the reply's end, comes straight after it
    is_after_a_head: bool = False  # a call opens between the mark before and this one


def _find_marks(text: str, tags: Tags) -> list[_Mark]:
    starts = tags.start.find_all(text)
    sequels = starts | {at: found for finish in tags.finishes for at, found in finish.find_all(text).items()}

    def mark(start: int, sequel_at: int) -> _Mark:
        sequel, opens = sequels.pop(sequel_at, None), starts.get(sequel_at)
        return _Mark(start, sequel_at + (sequel.size if sequel else 0), start < sequel_at, opens, sequel is not opens)

    marks = [mark(at, at + end.size) for at, end in exactly(tags.end).find_all(text).items()]
    marks += [mark(at, at) for at in list(sequels)]
    return sorted(marks, key=lambda each: each.start)


def _in_context(marks: Sequence[_Mark], before: str, text: str, tags: Tags) -> Iterator[_Mark]:
    """Sets the fields that depend on where calls open. One that opens in `before` has a negative place."""
    calls = sorted(at - len(before) for opening in tags.call_openings for at in opening.find_all(before + text))
    value_ends = [mark.start for mark in marks if mark.closes and (mark.opens or mark.finishes)]

    def first(places: list[int], start: int) -> int:
        index = bisect_left(places, start)
        return places[index] if index < len(places) else len(text)

    previous_stop = -len(before)
    for mark in marks:
        next_call = first(calls, mark.stop)
        gap = tags.after_finish.match(text[mark.stop : mark.stop + _LONGEST_GAP]) if mark.finishes else None
        yield replace(
            mark,
            may_be_last=next_call <= first(value_ends, mark.stop),
            is_before_a_call=next_call < len(text),
            is_at_a_boundary=gap is not None and next_call <= mark.stop + gap.size,
            is_after_a_head=first(calls, previous_stop) < mark.start,
        )
        previous_stop = mark.stop


class _Reader:
    def __init__(self, text: str, tags: Tags, keys: Keys, way: _Way, *, is_padded: bool) -> None:
        self._text, self._tags, self._keys, self._way = text, tags, keys, way
        self._seen = set(keys.seen)
        # Of the value that is being read:
        self._begin, self._is_padded = 0, is_padded
        self._open_tags, self._holds_end_tag = 0, False

    def _has_padding(self, mark: _Mark) -> bool:
        return mark.closes and self._text.endswith(self._tags.padding, self._begin, mark.start)

    def _ends_value(self, mark: _Mark) -> bool:
        if not (mark.opens or (mark.finishes and mark.may_be_last)):
            return False
        if self._way is _Way.NESTED and self._open_tags:
            return False
        is_empty = 0 < self._begin == mark.start
        if mark.closes and (self._has_padding(mark) or is_empty or not self._is_padded):
            return True
        if self._way is not _Way.LENIENT or self._holds_end_tag:
            return False
        if not mark.opens:
            return mark.closes or mark.is_at_a_boundary
        key = mark.opens.fields["key"]
        return key not in self._seen and (mark.closes or key in self._keys.declared)

    def _pass_over(self, mark: _Mark) -> None:
        if mark.closes:
            self._open_tags, self._holds_end_tag = max(self._open_tags - 1, 0), True
        if mark.opens:
            self._open_tags += 1

    def read(self, marks: Sequence[_Mark]) -> Reading | None:
        """None if the call never finishes, has a key twice, or may have finished inside an example of a call."""
        starts, values, padding = list[Found](), list[str](), self._tags.padding
        holds_a_head = False
        for mark in marks:
            holds_a_head = holds_a_head or mark.is_after_a_head
            if not self._ends_value(mark):
                self._pass_over(mark)
                continue
            value = self._text[self._begin : mark.start]
            values.append(value.removesuffix(padding) if mark.closes else value)
            if mark.finishes and mark.is_before_a_call and holds_a_head and self._way is not _Way.NESTED:
                return None
            if not mark.opens:
                return Reading(values[0], list(zip(starts, values[1:], strict=True)), mark.stop)
            if mark.opens.fields["key"] in self._seen:
                return None
            self._seen.add(mark.opens.fields["key"])
            starts.append(mark.opens)
            self._is_padded = self._text.startswith(padding, mark.stop)
            self._begin = mark.stop + (len(padding) if self._is_padded else 0)
            self._open_tags, self._holds_end_tag = 0, False
        return None


def _misfit(reading: Reading, keys: Keys) -> tuple[int, int]:
    """How many required keys are missing, and how many are not declared."""
    written = {start.fields["key"] for start, _ in reading.elements}
    return len(set(keys.required) - written - set(keys.seen)), len(written - set(keys.declared))


def read_rest(before: str, text: str, tags: Tags, keys: Keys, *, is_padded: bool) -> Reading | None:
    """None if the call is unfinished or ambiguous.

    `before` is a value up to its first markup, and `text` runs from there to the reply's end.
    """
    marks = list(_in_context(_find_marks(text, tags), before, text, tags))
    readings = [found for way in _Way if (found := _Reader(text, tags, keys, way, is_padded=is_padded).read(marks))]
    if not readings:
        return None
    best = min(readings, key=lambda reading: _misfit(reading, keys))
    rivals = (reading for reading in readings if _misfit(reading, keys) == _misfit(best, keys))
    return best if all(rival == best for rival in rivals) else None
