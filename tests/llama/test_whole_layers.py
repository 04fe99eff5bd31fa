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
