"""The engine's own Sequence, fed any tokens at all, against an oracle that sees the whole string."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import default_sampling
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.output.stops import StopMatcher
from strata_cli.engine.sequence import Sequence, thinking_limit
from strata_cli.engine.types.events import FinishReason, Text
from strata_cli.engine.types.request import Request
from tests.support.engines import GREEDY

LETTERS = "ab\n é🦜\ufffd"
END = 0


def generate(pieces, stops, cap, context=10_000, tokens=None):
    table = [b"<end>", *pieces]
    vocabulary = SimpleNamespace(
        size=len(table), endings={END}, control={END}, piece=table.__getitem__, encode=lambda *_, **__: []
    )
    model = SimpleNamespace(
        vocabulary=vocabulary,
        plan=SimpleNamespace(context=context),
        default_sampling=default_sampling(EngineOptions(), {}, {}),
        kernels=None,
        samplers=None,
    )
    sequence = Sequence(0, Request(prompt=[END], stops=stops, max_tokens=cap, sampling=GREEDY, logprobs=0), model)
    for token in tokens or [*range(1, len(table)), END]:
        if not sequence.finished:
            sequence.advance(np.eye(1, len(table), token, np.float32)[0])
    return CollectedReply().add(sequence.events)


def first_stop(text, stops):
    for end in range(1, len(text) + 1):
        if matches := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end - len(stop)], stop
    return None


def oracle(pieces, stops, cap):
    """The text, the reason, the stop, and the least and most tokens that may be counted."""
    text = b"".join(pieces[:cap]).decode(errors="replace")
    allowed = min(cap, len(pieces) + 1)
    if not (found := first_stop(text, stops)):
        return (
            text,
            FinishReason.END_OF_TURN if cap > len(pieces) else FinishReason.MAX_TOKENS,
            None,
            (allowed, allowed),
        )
    through = "".join(found)
    least = next(n for n in range(allowed + 1) if b"".join(pieces[:n]).decode(errors="replace").startswith(through))
    # Only later bytes, or the end, can show that an unfinished character is broken.
    return found[0], FinishReason.STOP_STRING, found[1], (least, allowed if through.endswith("\ufffd") else least)


@st.composite
def cut_bytes(draw):
    data = b"".join(
        draw(st.lists(st.sampled_from([*(c.encode() for c in LETTERS), b"\xf0\x9f", b"\xff"]), max_size=14))
    )
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@given(cut_bytes(), st.lists(st.text(LETTERS, max_size=3), max_size=4), st.integers(0, 15))
@example([b"ALPHA", b"\n", b"BETA"], ["\n"], 2)
@example([b"three"], ["ee", "hr"], 9)
@example([b"xabc"], ["bc", "abc"], 9)
@example([b"a\xf0\x9f", b"\xa6\x9cb"], ["🦜"], 9)
@example([b"a", b"\xf0\x9f"], ["a\ufffd"], 2)
def test_the_stream_equals_the_whole_string_oracle(pieces, stops, cap):
    reply = generate(pieces, stops, cap)
    text, reason, stop, (least, most) = oracle(pieces, stops, cap)
    assert (reply.text, reply.finish.reason, reply.finish.detail) == (text, reason, stop)
    assert least <= reply.finish.output_tokens == len(reply.scores) <= most
    assert all(event.text for event in reply.events if isinstance(event, Text))


@given(st.text(LETTERS, max_size=12), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3))
def test_only_a_tail_that_could_begin_a_stop_is_held_back(text, stops):
    matcher = StopMatcher(stops)
    held = text[len(matcher.feed(text)) :]
    assert matcher.matched or not held or any(stop.startswith(held) for stop in stops)


@pytest.mark.parametrize(
    ("cap", "reason"), [(3, "max_tokens"), (4, "context_full"), (32_000, "context_full"), (None, "context_full")]
)
def test_a_cap_is_clamped_to_the_room_left(cap, reason):
    reply = generate([b"a", b"b", b"c", b"d"], [], cap, context=4)
    assert (reply.text, reply.finish.reason) == ("abc", reason)


def test_256_repeats_end_a_reply():
    reply = generate([b"a", b"b"], [], None, tokens=[1] * 255 + [2] + [1] * 300)
    assert (reply.finish.reason, reply.finish.output_tokens) == (FinishReason.REPETITION, 512)


@pytest.mark.parametrize(
    ("budget", "cap", "limit"),
    [
        (None, 1000, float("inf")),
        (None, 2000, 1490),
        (100, 2000, 100),
        (1900, 2000, 1490),
        (100, 200, 100),
        (200, 200, 140),
    ],
)
def test_thinking_leaves_a_quarter_of_the_cap(budget, cap, limit):
    assert thinking_limit(budget, cap, 10) == limit
