"""The plan against what llama.cpp then allocates."""

import re
import sys
from collections import Counter
from dataclasses import replace

import pytest

from strata_cli.base.errors import EngineError
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import GIB, MIB, RAM, ExpertEngine, Part, describe_plan, make_plan
from tests.support.engines import assert_same_until_a_near_tie, complete, load, spec_of
from tests.support.flagship import write_flagship
from tests.support.rig import Rig
from tests.support.rpc_device import rpc_device
from tests.support.tiny import write_tiny
from tests.support.variants import CACHES, write_variant

PARTS = {"KV": Part.KV, "RS": Part.STATE, "compute": Part.COMPUTE}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    return {name: write_variant(folder / f"{name}.gguf", family) for name, family in CACHES.items()}


@pytest.fixture(scope="module")
def device():
    with rpc_device() as (endpoint, _):
        yield endpoint


def allocated(info, *, on_gpu):
    sizes = Counter()
    for name, size in info.allocated.items():
        if name.startswith("RPC") == on_gpu:
            sizes[name.split(" ", 1)[1]] += size
    return sizes


@pytest.mark.parametrize("options", [{}, {"kv": "int8", "parallel": 2, "prefill": 128}], ids=["default", "small"])
@pytest.mark.parametrize("kind", CACHES)
def test_each_buffer_is_within_a_tenth_of_what_is_allocated(models, kind, options):
    with Rig(models[kind], max_context=4096, **options) as rig:
        info = rig.model.info()
    real = allocated(info, on_gpu=False)
    assert real["KV"] and real["compute"] and bool(real["RS"]) == (kind == "hybrid") and not info.plan.estimated
    for use, part in PARTS.items():
        assert info.plan.size(part) == pytest.approx(real[use], rel=0.1), use


@pytest.mark.slow
@pytest.mark.parametrize("kind", CACHES)
def test_a_gpus_total_is_within_a_tenth_of_what_is_allocated(models, device, kind):

    with load(models[kind], rpc=device, max_context=4096, prefill=512, expert_cache="3", pcie_frac=0.5) as model:
        info = model.engine.info
    assert info.plan.total("RPC0") == pytest.approx(allocated(info, on_gpu=True).total(), rel=0.1)


@pytest.mark.parametrize("kind", CACHES)
def test_the_estimate_has_the_caches_right_and_says_what_it_is(models, kind):
    spec = spec_of(models[kind], max_context=4096)
    estimate = make_plan(spec.shape, Machine(8 * GIB, 2), spec.options)
    with Rig(models[kind], max_context=4096) as rig:
        plan = rig.model.plan
    for part in (Part.KV, Part.STATE):
        assert estimate.size(part) == pytest.approx(plan.size(part), rel=0.1)
    assert "estimate" in describe_plan(estimate)[-1] and "estimate" not in "".join(describe_plan(plan))


@pytest.mark.slow
@pytest.mark.parametrize(("resident", "layers_in_ram"), [(2048, 1), (0, 2)])
def test_kv_resident_moves_whole_layers_to_ram_and_changes_no_reply(tmp_path, device, resident, layers_in_ram):
    path, text = write_tiny(tmp_path, "qwen4exp")[0], "Pack my box with five dozen liquor jugs. " * 3
    infos, replies = [], []
    for tokens in (None, resident):
        with load(path, rpc=device, max_context=4096, prefill=64, kv="int8", kv_resident=tokens) as model:
            replies.append(complete(model, text, max_tokens=12))
            infos.append(model.engine.info)
    whole, part = (info.plan for info in infos)
    assert len(part.kv_in_ram) == layers_in_ram and not whole.size(Part.KV, RAM)
    assert part.size(Part.KV, "RPC0") == pytest.approx(whole.size(Part.KV) * resident / 4096, abs=100)
    assert allocated(infos[1], on_gpu=True)["KV"] == pytest.approx(part.size(Part.KV, "RPC0"), rel=0.1)
    assert_same_until_a_near_tie(*replies)


@pytest.mark.slow
def test_a_quantized_cache_is_rotated_unless_the_graph_has_no_room(models, granite):
    with Rig(models["dense"], kv="int8") as rig:
        assert rig.model.plan.rotates_kv
    with load(granite, kv="int8") as model:
        assert not model.engine.info.plan.rotates_kv
        assert "Paris" in complete(model, "The capital of France is", max_tokens=4).text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="a file with a hole takes its full size there")
def test_by_llama_cpps_sizes_a_12_gb_card_gives_the_flagships_experts_5_gb(tmp_path, device):
    from strata_cli.llama.devices import find_devices
    from strata_cli.llama.library import Library
    from strata_cli.llama.measure.buffers import Measurer

    path, head, projector = write_flagship(tmp_path)
    library = Library()
    found, devices = find_devices(library, None, device)
    pc = Machine(60 * GIB, 8, (replace(found.gpus[0], free=11_800 * MIB),))  # less what its driver takes
    for companion in ({"mmproj": projector}, {"mtp": head}):
        spec = spec_of(path, max_context=32_768, **companion)
        with Measurer(spec, library, devices) as measure:
            plan = make_plan(spec.shape, pc, spec.options, measure, ExpertEngine.STRATA)
        assert plan.size(Part.EXPERT_CACHE) >= 5 * 10**9 and plan.draft_tokens == 3 and not plan.estimated


def test_a_log_without_the_compute_buffers_size_is_an_error_and_not_a_size_of_zero(tiny, monkeypatch):
    monkeypatch.setattr("strata_cli.llama.measure.buffers._COMPUTE", re.compile("words that llama.cpp never logs"))
    with pytest.raises(EngineError, match='logs no "compute buffer size"'):
        Rig(tiny)
