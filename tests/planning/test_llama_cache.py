"""Plans for GPUs that bound a tensor's size, as Vulkan's do."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_cli.base.options import EngineOptions
from strata_cli.planning.llama_cache import CachingGpu, divide_cache
from strata_cli.planning.plan import GIB, MIB, RAM, Part, describe_plan, make_plan
from strata_cli.planning.shape import Layer
from strata_cli.planning.speed import typical_token_seconds
from tests.planning.test_plan import GB, flagship, machine


def layer_of(*sizes):
    return Layer(0, sum(sizes), 0, False, 0, tuple(("Q8_0", size) for size in sizes))


def bounded(largest_tensor, ram, *vram):
    pc = machine(ram, *vram, name="Vulkan")
    return replace(pc, gpus=tuple(replace(gpu, largest_tensor=largest_tensor) for gpu in pc.gpus))


def largest_cache_tensor(layers, budget):
    """As llama.cpp divides one GPU's budget, leaving aside that it rounds down to whole experts."""
    total, kinds = sum(layer.expert_bytes for layer in layers), Counter(layers)
    layers_worth = {kind: budget * count / total for kind, count in kinds.items()}
    return max(layers_worth[kind] * size for kind in kinds for _, size in kind.expert_tensors)


@pytest.mark.parametrize(("asked", "cache", "whole"), [(300, 300, 0), (400, 384, 0), (500, 384, 2), (1224, 384, 16)])
def test_granites_cache_on_lavapipe(asked, cache, whole):
    layers = dict.fromkeys(range(24), layer_of(17 * MIB, 17 * MIB, 17 * MIB))
    division = divide_cache([CachingGpu(1, 128 * MIB, layers)], asked * MIB)
    assert (division.cache, len(division.whole_layers)) == (cache * MIB, whole)


KINDS = st.sampled_from([layer_of(10, 10, 10), layer_of(10, 10, 16), layer_of(20, 10), layer_of(70, 70, 70)])
CARDS = st.tuples(st.integers(1, 4), st.none() | st.integers(5, 200), st.lists(KINDS, min_size=1, max_size=12))


@settings(max_examples=100)
@given(st.lists(CARDS, min_size=1, max_size=3), st.lists(KINDS, max_size=1), st.integers(0, 2000))
def test_no_tensor_outgrows_its_gpu_and_no_gpu_its_share(cards, head, size):
    shares = sum(share for share, _, _ in cards)
    gpus = [
        CachingGpu(share / shares, largest, dict(enumerate(layers, 100 * number)), head)
        for number, (share, largest, layers) in enumerate(cards)
    ]
    division = divide_cache(gpus, size)
    for gpu in gpus:
        whole = [layer for number, layer in gpu.layers.items() if number in division.whole_layers]
        cached = [layer for number, layer in gpu.layers.items() if number not in division.whole_layers]
        budget = division.cache * gpu.share
        assert cached and budget + sum(layer.expert_bytes for layer in whole) <= size * gpu.share + 1e-6
        tensors = [largest_cache_tensor(cached, budget), largest_cache_tensor(cached + head, budget)]
        tensors += [layer.largest_expert_tensor for layer in whole]
        assert gpu.largest_tensor is None or max(tensors) <= gpu.largest_tensor + 1e-6


@pytest.mark.parametrize("vram", [(24,), (16, 16)])
def test_what_the_cache_cannot_use_holds_whole_layers_and_frees_ram(vram):
    shape, options = flagship("Q2_0"), EngineOptions(max_context=32_768)
    pc = bounded(2 * GIB, 64, *vram)
    plan, unbounded = make_plan(shape, pc, options), make_plan(shape, bounded(None, 64, *vram), options)
    for gpu in pc.gpus:
        assert plan.size(Part.EXPERT_CACHE, gpu.name) == pytest.approx(6 * GIB)
        assert 0 <= unbounded.total(gpu.name) - plan.total(gpu.name) < shape.largest_expert_layer
    assert plan.size(Part.EXPERTS) == shape.expert_bytes
    assert plan.size(Part.EXPERTS, RAM) == shape.expert_bytes - shape.expert_bytes_of(plan.whole_layers)
    assert plan.pinned_layers == set(range(48)) - plan.whole_layers
    assert f"holds all of {len(plan.whole_layers)} layers' experts" in "\n".join(describe_plan(plan))
    assert not unbounded.whole_layers and "largest buffer" not in "\n".join(describe_plan(unbounded))
    seconds = [typical_token_seconds(shape, p, pc) for p in (unbounded, plan, replace(plan, whole_layers=frozenset()))]
    assert seconds[0] < seconds[1] < seconds[2]


def test_experts_that_fit_the_vram_but_not_a_tensor_are_cached():
    shape = flagship("Q2_0")
    assert not make_plan(shape, bounded(2 * GIB, 64, 80), EngineOptions()).experts_on_host
    plan = make_plan(shape, bounded(200 * 10**6, 64, 80), EngineOptions())
    assert plan.size(Part.EXPERT_CACHE) == pytest.approx(0.6 * GB) and not plan.whole_layers


def test_the_default_prefill_keeps_the_attention_mask_on_the_gpu():
    def prefill(largest_tensor, **options):
        pc = bounded(largest_tensor, 64, 80)
        return make_plan(flagship("Q2_0"), pc, EngineOptions(max_context=262_144, **options)).prefill

    assert (prefill(None), prefill(2 * GIB), prefill(2 * GIB, prefill=8192)) == (8192, 4096, 8192)
