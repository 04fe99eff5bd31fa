"""A real sliding-window model in a small context, where the windows of a shared prefix's branches don't all fit."""

import random

import pytest

from strata_cli.engine.types.events import FinishReason
from strata_cli.engine.types.request import Landmark, Request
from strata_cli.llama.context import NoRoomError
from tests.support.engines import GREEDY, assert_same_until_a_near_tie
from tests.support.rig import Rig
from tests.support.tiny import write_tiny


def chats(rng, context, count):
    """Each has one of two system prompts, and some go on from an earlier one."""

    def words(length):
        return rng.choices(range(97, 123), k=length)

    systems, prompts = [words(int(context * share)) for share in (0.4, 0.7)], []
    for _ in range(count):
        start = rng.choice([*systems, *systems, *prompts[-2:]])
        prompts.append(prompt := (start + words(rng.randint(1, context // 10 + 1)))[: context - 2])
        marks = [Landmark(min(len(start), len(prompt) - 1), 4), Landmark(len(prompt) - 1, 8)]
        cap = rng.choice([1, 4, 24])
        yield Request(prompt=prompt, landmarks=marks, max_tokens=cap, sampling=GREEDY, logprobs=5, ignore_eos=True)


def drive(rig, seed, context):
    """Returns the replies, and how many batches llama.cpp found no room for."""
    rng, decode, refusals = random.Random(seed), rig.model.context.decode, []

    def counting(chunks):
        try:
            decode(chunks)
        except NoRoomError as error:
            refusals.append(error)
            raise

    rig.model.context.decode = counting
    for request in chats(rng, context, 16):
        rig.add(request)
        for _ in range(rng.choice([0, 2, 30])):
            rig.step()
    rig.finish()
    replies = rig.replies.copy()
    assert {reply.finish.reason for reply in replies} <= {FinishReason.MAX_TOKENS, FinishReason.CONTEXT_FULL}
    for reply in replies[-3:]:
        rig.store.wipe()
        cold = rig.finish(rig.add(reply.sequence.request))
        assert cold.finish.cached_tokens == 0
        assert_same_until_a_near_tie(cold, reply)
    return replies, len(refusals)


@pytest.mark.parametrize(
    ("context", "window", "prefill", "parallel"),
    [(16, 128, 64, 4), (256, 128, 64, 4), (256, 64, 200, 4), (256, 256, 7, 2), (300, 128, 64, 8), (512, 200, 128, 4)],
)
@pytest.mark.slow
def test_shared_prefixes_never_fail_a_step(tmp_path, context, window, prefill, parallel):
    path = write_tiny(tmp_path, "gpt-oss", window=window)[0]
    with Rig(path, max_context=context, prefill=prefill, parallel=parallel) as rig:
        replies, refusals = drive(rig, context + window, context)
    assert refusals == 0
    assert context == 16 or sum(reply.finish.cached_tokens >= 0.4 * context - 1 for reply in replies) >= 10


@pytest.mark.slow
def test_when_the_count_is_wrong_a_batch_that_finds_no_room_is_tried_again(tmp_path):
    with Rig(write_tiny(tmp_path, "gpt-oss", window=128)[0], max_context=256, prefill=64) as rig:
        rig.store.slots.memory.window = None
        assert drive(rig, 1, 256)[1] > 0


def test_a_request_that_finds_no_room_even_alone_fails_alone(tiny):
    with Rig(tiny) as rig:
        decode = rig.model.context.decode

        def refuse_exclamations(chunks):
            if any(ord("!") in chunk.tokens for chunk in chunks):
                raise NoRoomError("no room")
            decode(chunks)

        rig.model.context.decode = refuse_exclamations
        replies = [rig.ask(prompt, max_tokens=3) for prompt in ("abc", "no!", "klm")]
        rig.finish()
    assert [reply.text for reply in replies] == ["def", "", "nop"] and replies[1].finish.reason is FinishReason.FAILED
