"""The plan against the test device's peak, with what the flagship has: a recurrent state and a head of experts."""

import pytest

from strata_cli.planning.plan import RAM, Part
from tests.support import gpu_scenes
from tests.support.engines import spec_of
from tests.support.tiny import write_tiny


@pytest.mark.slow
@pytest.mark.parametrize("resident", [None, 2048])
def test_a_hybrid_with_a_head_takes_within_a_tenth_of_its_plan(gpu, tmp_path, resident):
    path, head = write_tiny(tmp_path, "qwen4exp")
    options = {"max_context": 4096, "prefill": 512, "expert_engine": "strata", "expert_cache": "1"}
    spec = spec_of(path, mtp=head, kv_resident=resident, **options)
    peak, plan = gpu_scenes.play(gpu_scenes.peak_and_plan, spec, (1, 512, 4))
    assert plan.expert_engine == "strata" and plan.head_experts_on_host and bool(plan.kv_in_ram) == bool(resident)
    assert plan.size(Part.DRAFT_HEAD, RAM) >= spec.shape.draft_expert_bytes
    assert peak == pytest.approx(plan.total("TestGPU0"), rel=0.1)
