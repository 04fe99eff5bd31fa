"""Attention in whole models: against ggml's for each type of cache, and the same to the bit wherever the cells lie."""

import numpy as np
import pytest

from tests.support.apart import apart
from tests.support.engines import spec_of
from tests.support.logits import logits_of_each
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

ARCHITECTURES = ["qwen4exp", "gpt-oss"]  # one chooses 256 cells; the other has sinks and a sliding window


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_type_of_cache_is_attended_to_as_ggml_does(tmp_path, architecture):
    path, text = (
        write_tiny(tmp_path, architecture)[0],
        "".join(map(chr, np.random.default_rng(0).integers(97, 123, 600))),
    )
    kinds = [(kv, backend) for kv in ("f16", "int8", "q4") for backend in ("strata", "ggml")]
    results = logits_of_each([spec_of(path, kv=kv, backend=backend) for kv, backend in kinds], text, (64, 1, 1, 3))
    # Earlier, many of the tiny indexer's scores tie at 0, and each backend may choose other cells among those.
    logits = dict(zip(kinds, (rows[450:] for rows, *_ in results), strict=True))

    def distance(one, other):
        return np.median(np.abs(logits[one] - logits[other]).max(axis=1)) / logits[other].std()

    for kv in ("f16", "int8", "q4"):
        assert 0 < distance((kv, "strata"), (kv, "ggml")) < 0.02 + distance((kv, "ggml"), ("f16", "ggml"))


def read_in_two_ways(spec):
    """The last logits of one prompt: in an empty cache, and then with another's cells among its own."""
    from strata_cli.llama.context import Chunk
    from strata_cli.llama.model import Model

    context, rng = Model(spec, lambda _: None).context, np.random.default_rng(0)
    batches, results = rng.integers(256, size=(12, 50)).tolist(), []
    for others in (0, 7):
        context.wipe()
        for tokens in [*batches, [65]]:
            if others:
                context.decode([Chunk(0, context.next_position(0), rng.integers(256, size=others).tolist(), 1)])
            context.decode([Chunk(1, context.next_position(1), tokens, 1)])
        results.append(context.logits(0).copy())
    return results


@pytest.mark.parametrize(("architecture", "kv"), [("qwen4exp", "f16"), ("gpt-oss", "int8")])
def test_logits_do_not_depend_on_what_lies_between_a_prompts_cells(tmp_path, architecture, kv):
    spec = spec_of(write_tiny(tmp_path, architecture, window=1024)[0], parallel=2, spec=0, kv=kv)
    alone, among_others = apart(read_in_two_ways, spec)
    assert np.array_equal(alone, among_others)


def notices_of(spec):
    from strata_cli.llama.kernel_coverage import attention_notices
    from strata_cli.llama.model import Model

    return attention_notices(Model(spec, lambda _: None).kernels)


def test_attention_that_is_left_to_ggml_is_noticed(tmp_path, monkeypatch):
    assert apart(notices_of, spec_of(write_tiny(tmp_path, "gpt-oss")[0], kv="q4")) == []
    monkeypatch.setattr("tests.support.tiny.HEAD", 80)
    (tmp_path / "odd").mkdir()
    [notice] = apart(notices_of, spec_of(write_tiny(tmp_path / "odd", "gpt-oss")[0]))
    assert "head size is no multiple of 32" in notice
