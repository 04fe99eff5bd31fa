"""The plan against the peak that the stand-in for CUDA counts."""

import pytest

from strata_cli.planning.plan import RAM, Part
from tests.support import gpu_scenes
from tests.support.flagship import LAYERS, write_flagship
from tests.support.gpu_scenes import on_gpu, play_unchecked
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

SCRATCH = 24 * 2**20  # ggml's scratch memory and cuBLAS's for a tiny model, which --vram-reserve-mib has to cover


@pytest.fixture(scope="module")
def flagship(tmp_path_factory):
    return write_flagship(tmp_path_factory.mktemp("flagship"), with_tokenizer=True)[0]


@pytest.mark.parametrize(("context", "prefill"), [(32_768, 8192), (65_536, 4096)])
def test_the_flagship_fills_a_12_gb_card_as_planned_and_a_short_turn_keeps_its_cache(
    counting_gpu, flagship, monkeypatch, context, prefill
):
    """The chunks are the defaults with 64 GB of RAM. Here most experts stay on disk, which changes nothing in VRAM."""
    monkeypatch.setenv("STUB_CUDA_SAME_ROUTES", "1")
    spec = on_gpu(flagship, "auto", max_context=context, prefill=prefill, ram_budget_gib=1.5, pcie_frac=0.05)
    found = play_unchecked(gpu_scenes.steps_in_chunks, spec, (100, 1, None, 1, 100, 1, 256, 1))
    plan, refills = found.info.plan, [cost["gpu_refills"] for cost in found.costs]
    assert plan.expert_engine == "strata" and plan.sequences < 4 and plan.cache_in_compute["CUDA0"]
    assert found.totals["peak_vram"] == pytest.approx(plan.total("CUDA0"), rel=0.03)
    after_short_turns, after_long_prompt = refills[1] + refills[5] + refills[7], refills[3]
    assert after_short_turns <= 2 and 0 < after_long_prompt < LAYERS * 2 / 3


@pytest.mark.parametrize("resident", [None, 2048])
def test_a_hybrid_with_a_head_takes_what_its_plan_says(gpu, tmp_path, resident):
    path, head = write_tiny(tmp_path, "qwen4exp")
    spec = on_gpu(path, mtp=head, kv_resident=resident, max_context=4096, prefill=512, pcie_frac=0.3)
    found = play_unchecked(gpu_scenes.steps, spec, (1, 512, 4))
    plan = found.info.plan
    assert plan.expert_engine == "strata" and plan.head_experts_on_host and bool(plan.kv_in_ram) == bool(resident)
    assert plan.size(Part.DRAFT_HEAD, RAM) >= spec.shape.draft_expert_bytes
    assert 0.9 * plan.total("CUDA0") < found.totals["peak_vram"] < 1.1 * plan.total("CUDA0") + SCRATCH
