"""Strata's GPU engine on the stand-in for CUDA: its logits against the CPU's."""

import math

import numpy as np
import pytest

from strata_cli.llama.parent.logit_error import logit_error
from strata_cli.planning.plan import DISK, MIB, Part
from tests.support import gpu_scenes
from tests.support.engines import mean_kl_divergence, spec_of
from tests.support.families import FAMILIES, write_family
from tests.support.gpu_scenes import on_gpu, play, play_unchecked
from tests.support.logits import logits_of_each
from tests.support.program import ROOT
from tests.support.tiny import CHAIN, write_tiny

pytestmark = pytest.mark.slow

LICENSE = (ROOT / "LICENSE").read_text()
SIZES = (5, *[1] * 12, 4, 4, 4, 4, 20, 20, 60, 600, 1, 1, 4, 3000, 100, 1, 1)
ROOMY = {"prefill": 3072, "max_context": 4096, "parallel": 1}


def assert_everything_occurred(counters):
    misses_on_the_cpu = counters["routes"] - counters["gpu_routes"]
    kinds = ("hits", "fetches", "guesses", "swaps", "replays")
    assert min(misses_on_the_cpu, *(counters[f"gpu_{kind}"] for kind in kinds)) > 0, counters


@pytest.fixture(scope="module")
def on_the_cpu(shaped):
    return play(gpu_scenes.steps, spec_of(shaped[4], threads=1, **ROOMY), SIZES)


def test_granite_with_two_fifths_of_its_experts_cached_stays_close_to_the_cpu(granite, request):
    plain, sizes = spec_of(granite), (100, *[4] * 6, *[1] * 12)
    expected = play(gpu_scenes.steps, plain, sizes, LICENSE, 64)
    request.getfixturevalue("gpu")
    spec = on_gpu(granite, plain.shape.expert_bytes * 2 // 5 // MIB, pcie_frac=0.3)
    found = play_unchecked(gpu_scenes.steps, spec, sizes, LICENSE, 64)
    assert_everything_occurred(found.totals)
    assert [cost["routes"] for cost in found.costs[1:]] == [size * 24 * 8 for size in sizes[1:]]
    assert mean_kl_divergence(np.concatenate(expected.logits), np.concatenate(found.logits)) < 0.01


@pytest.mark.parametrize(
    ("cards", "options"),
    [(1, {}), (2, {"kv_resident": 0}), (2, {"ram_budget_gib": 0.004})],
    ids=["one card", "two cards and the KV cache in RAM", "two cards and a disk below"],
)
def test_batches_of_every_size_give_the_cpus_logits(on_the_cpu, gpu, shaped, monkeypatch, cards, options):
    monkeypatch.setenv("GGML_CUDA_DEVICES", str(cards))
    sizes = SIZES[:-4] if options else SIZES
    found = play(gpu_scenes.steps, on_gpu(shaped[4], 3, pcie_frac=0.3, **ROOMY, **options), sizes)
    plan = found.info.plan
    assert (plan.expert_engine, found.info.notices) == ("strata", ())
    assert len(set(plan.layer_places)) == cards and bool(plan.kv_in_ram) == ("kv_resident" in options)
    assert bool(plan.size(Part.EXPERTS, DISK)) == ("ram_budget_gib" in options) == (found.totals["disk_routes"] > 0)
    assert mean_kl_divergence(np.concatenate(on_the_cpu.logits[: len(sizes)]), np.concatenate(found.logits)) < 0.01
    assert found.totals["gpu_staged_blocks"] >= 4 * sum(size > 32 for size in sizes)
    assert_everything_occurred(found.totals)


def test_every_shape_of_block_gives_the_cpus_logits_and_is_replayed(tmp_path, request):
    paths = [write_family(tmp_path, name) for name in FAMILIES]
    text, batches, options = LICENSE[:56], (40, 1, 1, 1, 1, 4, 4, 4), {"max_context": 256, "spec": 0, "threads": 1}
    references = logits_of_each([spec_of(path, **options) for path in paths], text, batches)
    request.getfixturevalue("gpu")
    caches = [math.ceil(spec_of(path).shape.expert_bytes / 2 / MIB) for path in paths]
    specs = [on_gpu(path, cache, pcie_frac=0.2, **options) for path, cache in zip(paths, caches, strict=True)]
    results = logits_of_each(specs, text, batches)
    for name, (expected, *_), (logits, counters, _) in zip(FAMILIES, references, results, strict=True):
        assert counters["gpu_hits"] > 0 == counters["gpu_undivided_blocks"], name  # and it passed its self-check
        assert counters["gpu_recordings"] < counters["gpu_replays"] >= 6, name
        assert logit_error(expected, logits) < 0.02, name


@pytest.mark.parametrize(("quota", "engine"), [(0, "llama"), (30, "llama"), (48, "strata"), (70, "strata")])
@pytest.mark.parametrize("budget", [None, 0.03], ids=["all in RAM", "a disk below"])
def test_under_any_pinning_quota_every_size_is_served(counting_gpu, shaped, monkeypatch, quota, engine, budget):
    """The engine's own buffers take 38 MiB here, and the experts 40."""
    monkeypatch.setenv("STUB_CUDA_PINNABLE_MIB", str(quota))
    spec = on_gpu(shaped[24], 16, prefill=300, pcie_frac=0.5, ram_budget_gib=budget, parallel=1)
    found = play_unchecked(gpu_scenes.steps, spec, (1, 4, 30, 256, 300, 1))
    assert found.info.plan.expert_engine == engine
    assert ("refused to pin" if engine == "strata" else "The next start tries it again") in found.info.notices[0]
    assert found.totals["gpu_hits"] > 0 or engine == "llama"


def test_a_separate_heads_experts_are_cached_and_are_not_run_for_a_prompt(gpu, tmp_path):
    model, head = write_tiny(tmp_path, "qwen4exp", chain=True)
    for_prompt, for_guesses, guesses = play(
        gpu_scenes.head_at_work, on_gpu(model, mtp=head, prefill=2048, max_context=2048)
    )
    assert for_prompt == 0 < for_guesses and guesses == CHAIN[501 % len(CHAIN) :][:3]


def test_a_late_cpu_fails_the_step_and_the_next_is_right(gpu, noise):
    failure, before, after = play(gpu_scenes.late_step, on_gpu(noise))
    assert "the GPU gave up waiting" in failure
    assert mean_kl_divergence(before, after) < 0.001 and np.isfinite(after).all()


def test_no_thread_polls_while_the_engine_is_idle(gpu, noise):
    running, wakings = play(gpu_scenes.activity_while_idle, on_gpu(noise))
    assert running < 10 and wakings < 50


def test_ggml_never_sees_the_variable_that_would_spread_a_graph_over_streams(gpu, noise, monkeypatch):
    monkeypatch.setenv("GGML_CUDA_GRAPH_OPT", "1")
    assert play(gpu_scenes.variable_at_the_first_context, on_gpu(noise), "GGML_CUDA_GRAPH_OPT") is None
