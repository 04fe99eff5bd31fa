"""Ways to drive an engine."""

import numpy as np

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.chat.conversation import Message, Turn
from strata_cli.chat.transcript import Transcript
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
        return Transcript().add(events)


def complete(model, prompt, **options):
    tokens = model.engine.tokenize([prompt]) if isinstance(prompt, str) else prompt
    return run(model, Request(prompt=tokens, **{"sampling": GREEDY, "logprobs": 2, **options}))


def turn(*texts, **options):
    messages = [Message(("user", "assistant")[index % 2], [text]) for index, text in enumerate(texts)]
    return Turn(**{"messages": messages, "sampling": GREEDY, **options})


def assert_same_until_a_near_tie(first, second):
    """Both need scores with two alternatives."""
    for ours, theirs in zip(first.scores, second.scores, strict=False):
        if ours.piece != theirs.piece:
            assert ours.top[0].logprob - ours.top[1].logprob < NEAR_TIE, (first.text, second.text)
            return
        assert abs(ours.logprob - theirs.logprob) < NEAR_TIE
    assert len(first.scores) == len(second.scores) > 0


def mean_kl_divergence(reference, other):
    """Of two arrays of logits, one row for each position."""

    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    ours, theirs = log_softmax(reference), log_softmax(other)
    return float((np.exp(ours) * (ours - theirs)).sum(axis=1).mean())
