import argparse
import textwrap
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import Sampling, default_sampling, with_defaults
from strata_cli.packs.packer import STARTER_MODEL
from tests.support.apart import apart
from tests.support.engines import complete, load, mean_kl_divergence, spec_of
from tests.support.logits import logits_of

DEPTH = 8192


@pytest.fixture(scope="module")
def exact(granite, packed):
    return packed(STARTER_MODEL, "--quant", "F16")


@pytest.fixture(scope="module")
def quantized(granite, packed):
    return packed(STARTER_MODEL, "--quant", "Q4_K_M")


def test_granite_is_as_close_to_its_f16_as_stock_ggml_is(exact, quantized):
    with open(textwrap.__file__, encoding="utf-8") as source:
        text = source.read()
    reference = logits_of(spec_of(exact, backend="ggml"), text, 64, 2048)[0]
    ours, theirs = (
        mean_kl_divergence(reference, logits_of(spec_of(quantized, backend=backend), text, 64, 2048)[0])
        for backend in ("strata", "ggml")
    )
    print(f"KL from F16: Strata {ours:.5f}, ggml {theirs:.5f}")
    assert 0 < ours < 1.1 * theirs


def logits_at_depth(spec, state_file):
    """Of 128 tokens of Python source after DEPTH others. The first call reads those, and saves its cache."""
    from strata_cli.llama.context import Chunk
    from strata_cli.llama.model import Model

    model, rows = Model(spec, lambda _: None), []
    with open(argparse.__file__, encoding="utf-8") as source:
        tokens = model.vocabulary.encode(source.read())
    if state_file.exists():
        assert model.context.restore(0, np.load(state_file))
    else:
        for start in range(0, DEPTH, 512):
            model.context.decode([Chunk(0, start, tokens[start : start + 512], 1)])
        np.save(state_file, model.context.save(0))
    for start in (DEPTH, DEPTH + 64):
        model.context.decode([Chunk(0, start, tokens[start : start + 64], 64)])
        rows += [model.context.logits(index).copy() for index in range(64)]
    return np.array(rows)


def test_deep_in_a_text_too_granite_stays_close_to_its_f16(exact, quantized, tmp_path):
    def logits(path, backend):
        spec = spec_of(path, backend=backend, max_context=DEPTH + 256, prefill=512)
        return apart(logits_at_depth, spec, tmp_path / "state.npy")

    others = [logits(quantized, "strata"), logits(quantized, "ggml"), logits(exact, "strata")]
    reference = logits(exact, "ggml")
    ours, theirs, unquantized = (mean_kl_divergence(reference, other) for other in others)
    print(f"KL from F16 at {DEPTH}: Strata {ours:.5f}, ggml {theirs:.5f}, Strata on F16 {unquantized:.7f}")
    assert 0 < ours < 1.25 * theirs, "with so few tokens, the margin is wider"
    assert 0 < unquantized < theirs / 50


def test_routing_is_counted_for_each_expert(granite):
    with load(granite, spec=0) as model:
        complete(model, [5], max_tokens=10, ignore_eos=True)
        routing = np.array(model.engine.status(with_routing=True).routing)
    assert routing.shape == (24, 32) and (routing.sum(axis=1) == 10 * 8).all() and routing.max() <= 10


@pytest.mark.parametrize("with_kernels", [True, False])
def test_sampling_follows_its_options(with_kernels):
    from strata_cli.llama.kernels import Kernels
    from strata_cli.llama.library import Library
    from strata_cli.llama.sampler import Sampler

    kernels = Kernels(Library()) if with_kernels else None
    logits = np.random.default_rng(0).normal(-30, 1, 5003).astype(np.float32)
    logits[[5002, 17, 2500, 0]] = np.log([0.5, 0.3, 0.15, 0.05])

    def draw(count, prompt=(), bias=None, allowed=None, **options):
        sampling = Sampling(
            **{"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "seed": 3, **options}
        )
        sampler, tokens = Sampler(replace(sampling, logit_bias=bias or {}), logits.size, prompt, kernels), []
        for _ in range(count):
            tokens.append(sampler.sample(logits, allowed))
            sampler.accept(tokens[-1])
        sampler.close()
        return tokens

    counts = Counter(draw(4000))
    assert [counts[token] / 4000 for token in (5002, 17, 2500, 0)] == pytest.approx([0.5, 0.3, 0.15, 0.05], abs=0.03)
    assert draw(50) == draw(50) == draw(50, top_k=0) != draw(50, seed=4)
    assert set(draw(300, top_k=2)) == set(draw(300, top_p=0.7)) == set(draw(300, min_p=0.5)) == {5002, 17}
    assert draw(3, temperature=0) == [5002] * 3
    assert draw(4, temperature=0, presence_penalty=2) == [5002, 17, 2500, 5002]
    assert draw(1, [5002], temperature=0, presence_penalty=2) == [5002], "OpenAI's penalties ignore the prompt"
    assert draw(1, [5002], temperature=0, repeat_penalty=2) == [17]
    assert set(draw(20, bias={9: 100})) == {9} and 5002 not in draw(50, bias={5002: -np.inf})
    assert set(draw(20, allowed=np.arange(5003) == 44)) == {44}


def test_a_models_recommended_sampling_fills_in_what_a_request_leaves_out():
    stored = {"general.sampling.temp": 1.0, "general.sampling.top_k": 20, "general.sampling.top_p": 7}
    defaults = default_sampling(EngineOptions(), stored, {})
    filled = with_defaults(Sampling(temperature=0), defaults)
    assert (filled.temperature, filled.top_k, filled.top_p) == (0, 20, 0.95)
