"""Layers whose experts stay on a GPU beside llama.cpp's cache. An RPC device stands in for a Vulkan one."""

import pytest

from strata_cli.planning.plan import Part
from tests.support.engines import mean_kl_divergence, spec_of
from tests.support.gpu_scenes import play
from tests.support.route_counts import read, read_as_if_bounded
from tests.support.rpc_device import rpc_device
from tests.support.tiny import CHAIN, write_tiny

pytestmark = pytest.mark.slow

SIZES = (4, 1, 1, 2, 1, 1, 1, 1)


def test_whole_layers_change_no_answer_and_their_routes_are_counted(home, tmp_path):
    path = write_tiny(tmp_path, "qwen4exp")[0]
    expected = play(read, spec_of(path, threads=1), CHAIN, SIZES)
    layer = spec_of(path).shape.layers[0]
    with rpc_device() as (endpoint, _):
        spec = spec_of(path, rpc=endpoint, expert_cache="1", pcie_frac=0.3, threads=1)
        found = play(read_as_if_bounded, layer.largest_expert_tensor * 5 // 4, spec, CHAIN, SIZES)
    assert found.info.plan.whole_layers == {0} and found.info.plan.expert_engine == "llama"
    assert (
        found.info.allocated[f"RPC0[{endpoint}] model"]
        > found.info.plan.size(Part.DENSE, "RPC0") + 0.9 * layer.expert_bytes
    )
    assert mean_kl_divergence(expected.logits, found.logits) < 0.01
    assert 0.25 < found.share_on_gpu < 1 and found.reported.hit_rate == pytest.approx(found.share_on_gpu)


def read_with_no_cache_in_llama_cpp(*arguments):
    """The check's routes all reach the CPU, as they do when llama.cpp passes its cache by."""
    from strata_cli.llama.loader import Loader

    def open_context(loader, model, parameters, undo, real=Loader.open_context):
        parameters.moe_cache_size = 0
        return real(loader, model, parameters, undo)

    Loader.open_context = open_context
    return read(*arguments)


def test_a_cache_that_gets_no_hits_is_given_up(home, tiny):
    with rpc_device() as (endpoint, _):
        spec = spec_of(tiny, rpc=endpoint, expert_cache="1", threads=1)
        info = play(read_with_no_cache_in_llama_cpp, spec, CHAIN, SIZES[:2]).info
    assert any("got no hits" in notice for notice in info.notices) and not info.plan.size(Part.EXPERT_CACHE)
