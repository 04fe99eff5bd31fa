"""Strata on ggml's Vulkan backend, with lavapipe for a GPU. It is slow, so the texts are short."""

import os
import random
import sys
from dataclasses import replace

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.bench.gpu_check import check_gpu, describe
from strata_cli.bench.shaped_model import Geometry
from strata_cli.installer.hardware import System
from strata_cli.installer.vulkan import missing_for_build
from strata_cli.llama.parent.isolated import find_machine
from strata_cli.planning.plan import DISK, GIB, MIB, Part
from tests.platforms.lavapipe import build_options, vulkan_variables
from tests.support.engines import assert_same_until_a_near_tie, complete, load, mean_kl_divergence, spec_of
from tests.support.gpu_scenes import play
from tests.support.native import call
from tests.support.program import ROOT, succeeds
from tests.support.route_counts import read, read_as_if_bounded
from tests.support.tiny import CHAIN, write_tiny

pytestmark = pytest.mark.timeout(3600)

GPU = "Vulkan0"
TEXT = (ROOT / "LICENSE").read_text()
SIZES = (1,) * 24 + (4,) * 2  # single tokens, and draft windows
# The lower of the two shares that a first start's calibration tries, which leaves the GPU the least to do.
GRANITE = {"pcie_frac": 0.1, "threads": 1, "max_context": 256}
SMALL_CACHE = {"expert_cache": "1", "pcie_frac": 0.3, "threads": 1}


@pytest.fixture(scope="module")
def variables(workshop):
    return vulkan_variables(workshop("vulkan"))


@pytest.fixture
def lavapipe(variables, home, monkeypatch):
    """The processes that a test starts have the GPU."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(variables["PYTHONPATH"])  # multiprocessing gives a child this process's path


@pytest.fixture(scope="module")
def on_cpu(granite):
    return play(read, spec_of(granite, **GRANITE), TEXT, SIZES).logits


def assert_the_gpu_does_its_share(found, on_cpu):
    divergence = mean_kl_divergence(on_cpu, found.logits)
    print(f"{found.share_on_gpu:.1%} of the routes on the GPU, at a mean KL divergence of {divergence:.4f}")
    assert found.share_on_gpu >= 0.4 and divergence < 0.01
    plan, allocated = found.info.plan, found.info.allocated
    weights = plan.size(Part.DENSE, GPU) + plan.size(Part.EXPERTS, GPU)
    assert allocated[f"{GPU} model"] == pytest.approx(weights, rel=0.02)
    assert allocated.get(f"{GPU} MoE cache", 0) == pytest.approx(plan.size(Part.EXPERT_CACHE), rel=0.02)


def test_the_set_up_accepts_what_the_wheel_is_built_from(workshop):
    environment = os.environ | {"CMAKE_ARGS": " ".join(build_options(workshop("vulkan")))}
    assert missing_for_build(replace(System.current(), environment=environment)) == ""


def test_the_wheel_passes_the_set_ups_check(lavapipe):
    call(sys.executable, "-P", "-m", "strata_cli.bench.build_check", "Vulkan")


def test_the_plan_knows_the_largest_tensor_and_says_what_follows(lavapipe, granite):
    (gpu,) = find_machine(None).gpus
    assert (gpu.name, gpu.largest_tensor) == (GPU, 128 * MIB)
    flags = ("--expert-cache", 500, "--pcie-frac", 0.3, "--max-context", 256, "--threads", 1, "--temperature", 0)
    result = succeeds("chat", granite, *flags, "--system", "Be brief.", "-p", "Capital of France?", "--max-tokens", 10)
    said = " ".join(result.stderr.split())
    assert "expert cache 403 MB" in said and "the rest holds all of 2 layers' experts" in said
    assert "Paris" in result.stdout


@pytest.mark.parametrize(("cache", "whole_layers"), [("300", 0), ("500", 2)])
def test_a_cache_of_any_size_is_used(lavapipe, granite, on_cpu, cache, whole_layers):
    found = play(read, spec_of(granite, expert_cache=cache, **GRANITE), TEXT, SIZES)
    assert_the_gpu_does_its_share(found, on_cpu)
    assert len(found.info.plan.whole_layers) == whole_layers
    assert found.reported.hit_rate == pytest.approx(found.share_on_gpu)


def test_auto_gives_a_large_card_every_expert(lavapipe, granite, on_cpu):
    found = play(read, spec_of(granite, **GRANITE), TEXT, SIZES)
    assert_the_gpu_does_its_share(found, on_cpu)
    assert found.share_on_gpu == 1 and found.reported.hit_rate is None


def test_auto_fills_a_small_card_with_a_cache_and_whole_layers(lavapipe, granite, on_cpu):
    reserve = find_machine(None).gpus[0].free // MIB - 1000
    found = play(read, spec_of(granite, vram_reserve_mib=reserve, **GRANITE), TEXT, SIZES)
    assert_the_gpu_does_its_share(found, on_cpu)
    assert found.info.plan.whole_layers and found.reported.hit_rate == pytest.approx(found.share_on_gpu)


def test_whole_layers_go_with_a_disk_tier(lavapipe, granite, on_cpu):
    found = play(read, spec_of(granite, expert_cache="500", ram_budget_gib=400 * MIB / GIB, **GRANITE), TEXT, SIZES[:8])
    assert_the_gpu_does_its_share(found, on_cpu[:8])
    assert found.info.plan.whole_layers and found.info.plan.size(Part.EXPERTS, DISK) and found.reported.disk


def test_a_cache_that_gets_no_hits_is_given_up_at_the_start(lavapipe, granite, on_cpu):
    found = play(read_as_if_bounded, None, spec_of(granite, expert_cache="500", **GRANITE), TEXT, SIZES[:2])
    assert any("got no hits" in notice for notice in found.info.notices)
    assert not found.info.plan.size(Part.EXPERT_CACHE) and f"{GPU} MoE cache" not in found.info.allocated
    assert mean_kl_divergence(on_cpu[:2], found.logits) < 0.01


def test_a_hybrid_models_drafts_are_accepted(lavapipe, tiny):
    with load(tiny, spec=3, spec_min_p=0, **SMALL_CACHE) as model:
        assert model.engine.info.drafts_with_head and set(model.engine.info.plan.layer_places) == {GPU}
        reply = complete(model, "abc", max_tokens=24)
    assert reply.text == CHAIN[3:27] and reply.finish.accepted_tokens > 0


@pytest.fixture(scope="module", params=["qwen4exp", "qwen35moe"])
def noise(request, tmp_path_factory):
    """A hybrid model with random weights, its head if that is separate, and its reply to CHAIN on the CPU."""
    path, head = write_tiny(tmp_path_factory.mktemp("noise"), request.param)
    with load(path, threads=1, spec=0) as model:
        return path, head, complete(model, CHAIN, max_tokens=12)


def test_a_hybrid_models_wrong_drafts_are_rolled_back(lavapipe, noise):
    """With two letters to choose from, the prompt always has something to draft, and often the wrong thing."""
    path, head, _ = noise
    prompt = "".join(random.Random(0).choices("ab", k=96))
    request = {"sampling": Sampling(temperature=2, seed=1, logit_bias=dict.fromkeys(b"ab", 100)), "max_tokens": 32}
    with load(path, mtp=head, spec=3, spec_min_p=0, **SMALL_CACHE) as model:
        reply = complete(model, prompt, **request)
    with load(path, spec=0, **SMALL_CACHE) as model:
        expected = complete(model, prompt, **request)
    assert reply.finish.drafted_tokens > reply.finish.accepted_tokens
    assert_same_until_a_near_tie(expected, reply)


def test_a_prefix_is_reused_from_the_gpu_and_from_ram(lavapipe, noise):
    path, _, expected = noise
    with load(path, parallel=1, spec=0, **SMALL_CACHE) as model:
        replies = [complete(model, CHAIN, max_tokens=12) for _ in range(2)]
        complete(model, CHAIN[::-1], max_tokens=1)  # which takes the only slot
        replies.append(complete(model, CHAIN, max_tokens=12))
    assert [reply.finish.reuse.source for reply in replies] == [None, "kv", "ram"]
    for reply in replies:
        assert_same_until_a_near_tie(expected, reply)


def test_the_gpu_check_passes_without_the_engine_that_needs_cuda(lavapipe):
    geometry = Geometry(4, experts=128, hidden=256, width=64, heads=6, vocabulary=512)
    report = check_gpu(EngineOptions(threads=1, prefill=64), Reporter(), geometry)
    assert report["passed"] and list(report["engines"]) == ["plain", "llama"], describe(report)
