"""Strata's GPU engine on the test device, against the CPU."""

import math

import numpy as np
import pytest

from strata_cli.bench.shaped_model import Geometry, write_shaped_model
from strata_cli.llama.parent.logit_error import logit_error
from strata_cli.planning.plan import DISK, MIB, Part
from tests.support import gpu_scenes
from tests.support.engines import mean_kl_divergence, spec_of
from tests.support.families import FAMILIES, write_family
from tests.support.gpu_scenes import play
from tests.support.logits import logits_of, logits_of_each
from tests.support.program import ROOT
from tests.support.tiny import CHAIN, write_tiny

pytestmark = pytest.mark.slow

LICENSE = (ROOT / "LICENSE").read_text()
SIZES = (5, *[1] * 12, 4, 4, 4, 4, 60, 300, 1, 1, 4, 260, 100, 1, 1)


def on_gpu(path, cache=1, **options):
    return spec_of(path, **{"expert_engine": "strata", "expert_cache": str(cache), "threads": 1, **options})


def assert_everything_occurred(counters):
    misses_on_the_cpu = counters["routes"] - counters["gpu_routes"]
    assert min(counters["gpu_hits"], misses_on_the_cpu, counters["gpu_fetches"], counters["gpu_swaps"]) > 0, counters


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    def write(layers):
        path = tmp_path_factory.mktemp("shaped") / f"layers{layers}.gguf"
        write_shaped_model(path, Geometry(layers, experts=64, hidden=256, width=128, heads=6, vocabulary=512))
        return path

    return {layers: write(layers) for layers in (4, 24)}


@pytest.fixture(scope="module")
def on_the_cpu(shaped):
    return play(gpu_scenes.steps, spec_of(shaped[4], prefill=512, threads=1), SIZES)[0]


def test_granite_with_two_fifths_of_its_experts_cached_stays_close_to_the_cpu(granite, request):
    text, plain = LICENSE, spec_of(granite)
    reference = logits_of(plain, text, 4, 96)[0]
    request.getfixturevalue("gpu")
    logits, counters, _ = logits_of(
        on_gpu(granite, plain.shape.expert_bytes * 2 // 5 // 2**20, pcie_frac=0.05), text, 4, 96
    )
    assert_everything_occurred(counters)
    assert counters["routes"] == 96 * 24 * 8
    assert mean_kl_divergence(reference, logits) < 0.01


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        ({}, {}),
        ({"TEST_GPU_MIB": "4096,4096"}, {"kv_resident": 0}),
        ({"TEST_GPU_MIB": "4096,4096"}, {"ram_budget_gib": 0.004}),
    ],
    ids=["one device", "two devices and the KV cache in RAM", "two devices and a disk below"],
)
def test_batches_of_every_size_give_the_cpus_logits(on_the_cpu, gpu, shaped, monkeypatch, environment, options):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    spec = on_gpu(shaped[4], 3, prefill=512, pcie_frac=0.1, **options)
    logits, counters, info = play(gpu_scenes.steps, spec, SIZES)
    assert (info.plan.expert_engine, info.notices) == ("strata", ())
    assert len(set(info.plan.layer_places)) == 1 + bool(environment) and bool(info.plan.kv_in_ram) == (
        "kv_resident" in options
    )
    assert mean_kl_divergence(on_the_cpu, logits) < 0.01
    assert counters[-1]["gpu_staged_blocks"] == 2 * 4
    if info.plan.size(Part.EXPERTS, DISK):
        assert min(counters[-1][name] for name in ("disk_routes", "gpu_hits", "gpu_swaps")) > 0
    else:
        assert "ram_budget_gib" not in options
        assert_everything_occurred(counters[-1])


def test_every_shape_of_block_gives_the_cpus_logits(tmp_path, request):
    paths = [write_family(tmp_path, name) for name in FAMILIES]
    text, batches, options = LICENSE[:64], (40, 1, 1, 2, 4), {"max_context": 256, "spec": 0, "threads": 1}
    references = logits_of_each([spec_of(path, **options) for path in paths], text, batches)
    request.getfixturevalue("gpu")
    caches = [math.ceil(spec_of(path).shape.expert_bytes / 2 / MIB) for path in paths]
    specs = [on_gpu(path, cache, pcie_frac=0.2, **options) for path, cache in zip(paths, caches, strict=True)]
    results = logits_of_each(specs, text, batches)
    for name, (expected, *_), (logits, counters, _) in zip(FAMILIES, references, results, strict=True):
        assert counters["gpu_hits"] > 0 == counters["gpu_staged_blocks"], name  # and it passed its self-check
        assert logit_error(expected, logits) < 0.02, name


def test_experts_that_cant_be_pinned_still_serve(gpu, shaped, monkeypatch):
    monkeypatch.setenv("TEST_GPU_PINNABLE_MIB", "32")  # the engine's own buffers fit, and 42 MB of experts don't
    _, counters, info = play(gpu_scenes.steps, on_gpu(shaped[24], 16, prefill=300), (1,) * 12 + (300, 1))
    assert info.plan.expert_engine == "strata" and "refused to pin 42 MB" in info.notices[0]
    assert counters[-1]["gpu_fetches"] == 0 < counters[-1]["gpu_hits"]


def test_a_decode_step_synchronizes_as_often_with_24_layers_as_with_4(gpu, shaped):
    few, many = (play(gpu_scenes.synchronizations_in_a_step, on_gpu(shaped[n], n * 3 // 4)) for n in (4, 24))
    assert few[0] == many[0] > 0
    assert many[1]["routes"] == 5 * 24 * 10 > many[1]["gpu_routes"] > 0


def test_a_long_batch_borrows_from_the_cache_uploads_what_it_lacks_and_gives_the_room_back(gpu, shaped):
    spec = on_gpu(shaped[24], 30, prefill=512, max_context=2048, spec=0, parallel=1)
    _, (short, long, after, later), _ = play(gpu_scenes.steps, spec, (1, 512, 1, 1))
    assert short["gpu_refills"] == long["gpu_refills"] == 0 < after["gpu_refills"] == later["gpu_refills"] < 24
    assert 0.25 < (long["gpu_bytes"] - short["gpu_bytes"]) / spec.shape.expert_bytes < 0.5


def test_the_cache_takes_in_the_compute_buffer_and_the_plan_is_within_a_tenth(gpu, shaped, monkeypatch):
    monkeypatch.setenv("TEST_GPU_MIB", "150")
    spec = on_gpu(shaped[24], "auto", prefill=1024, max_context=2048, vram_reserve_mib=0, spec=0, parallel=1)
    peak, plan = play(gpu_scenes.peak_and_plan, spec, (1, 1024, 1, 200, 1))
    assert plan.expert_engine == "strata" and 0 < plan.cache_in_compute["TestGPU0"] < plan.size(Part.EXPERT_CACHE)
    assert peak == pytest.approx(plan.total("TestGPU0"), rel=0.1)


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
