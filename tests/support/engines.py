"""Ways to drive an engine."""

import itertools
import math

import numpy as np

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.conversation import Message, Turn
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types.request import Request

GREEDY = Sampling(temperature=0)
NEAR_TIE = 0.25  # logits this close may change places between one kernel and another


def spec_of(path, **options):
    return find_model(str(path), EngineOptions(**{"max_context": 1024, "disk_cache_gib": 0, **options}), Reporter())


def load(path, **options):
    return ChatModel(spec_of(path, **options), Reporter())


def run(model, request):
    with EventStream(model.engine, request) as events:
        return CollectedReply().add(events)


def complete(model, prompt, **options):
    tokens = model.engine.tokenize([prompt]) if isinstance(prompt, str) else prompt
    return run(model, Request(prompt=tokens, **{"sampling": GREEDY, "logprobs": 5, **options}))


def turn(*texts, **options):
    messages = [Message(("user", "assistant")[index % 2], [text]) for index, text in enumerate(texts)]
    return Turn(**{"messages": messages, "sampling": GREEDY, **options})


def assert_same_until_a_near_tie(first, second):
    """Both need scores with alternatives. Where they part, each must have scored the other's token as the other did."""
    same = list(
        itertools.takewhile(
            lambda n: first.scores[n].piece == second.scores[n].piece, range(min(len(first.scores), len(second.scores)))
        )
    )
    for n in same:
        assert abs(first.scores[n].logprob - second.scores[n].logprob) < NEAR_TIE
    if len(same) == min(len(first.scores), len(second.scores)):
        assert len(first.scores) == len(second.scores) > 0
        return
    for ours, theirs in itertools.permutations((first.scores[len(same)], second.scores[len(same)])):
        logprob = next((each.logprob for each in ours.top if each.piece == theirs.piece), -math.inf)
        assert max(ours.logprob - logprob, abs(theirs.logprob - logprob)) < NEAR_TIE, (first.text, second.text)


def mean_kl_divergence(reference, other):
    """Of two arrays of logits, one row for each position."""

    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    ours, theirs = log_softmax(reference), log_softmax(other)
    return float((np.exp(ours) * (ours - theirs)).sum(axis=1).mean())
