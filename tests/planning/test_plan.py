import itertools
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.packs.header import Header, LongArray, TensorInfo
from strata_cli.planning.buffers import estimate_buffers
from strata_cli.planning.machine import Gpu, Machine, available_ram, usable_cores
from strata_cli.planning.picture_batch import picture_batch
from strata_cli.planning.plan import DISK, GIB, MIB, RAM, DoesNotFitError, Part, make_plan
from strata_cli.planning.shape import Layer, model_shape
from strata_cli.planning.shortage import vram_shortage
from strata_cli.planning.speed import typical_token_seconds
from tests.support.cards import card

GB = 10**9
SIZES = {"Q2_0": (66, 34), "IQ2_XS": (68, 36), "IQ3_XXS": (76, 43), "IQ3_S": (84, 50)}  # in all, and experts


def flagship(quant):
    """Its published geometry."""
    total, experts = SIZES[quant]
    sizes = {"token_embd.weight": 0.45 * GB, "output.weight": 0.52 * GB, "per_layer_token_embd.weight": 28.8 * GB}
    dense = (total - experts) * GB - sum(sizes.values())
    for layer in range(48):
        sizes[f"blk.{layer}.{'attn_q' if layer % 4 == 3 else 'ssm_out'}.weight"] = dense / 48
        sizes |= {f"blk.{layer}.ffn_{name}_exps.weight": experts * GB / 48 / 3 for name in ("gate", "up", "down")}
    settings = {
        "block_count": 48, "context_length": 262_144, "embedding_length": 2560, "expert_count": 512,
        "expert_used_count": 10, "expert_feed_forward_length": 640, "attention.head_count": 24,
        "attention.head_count_kv": 2, "attention.key_length": 256, "attention.indexer.key_length": 128,
        "ssm.inner_size": 6144, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.conv_kernel": 4,
        "hyper_connection.count": 4,
    }  # fmt: skip
    metadata = {"general.architecture": "qwen4exp", "tokenizer.ggml.tokens": LongArray(248_320)}
    metadata |= {f"qwen4exp.{key}": value for key, value in settings.items()}
    return model_shape(
        [Header(metadata, tuple(TensorInfo(n, (1,), "", 0, int(s)) for n, s in sizes.items()), 0)], None, 9 * 10**8
    )


def with_head(shape):
    """The published one, in Q8_0."""
    head = Layer(10**8, 2_670_000_000, 1280, False, 0)
    return replace(shape, draft_layers=(head,), draft_output_bytes=675 * 10**6)


def machine(ram, *vram, name="CUDA"):
    return Machine(
        int(ram * GB),
        8,
        tuple(card(f"{name}{n}", int(size * GB)) for n, size in enumerate(vram)),
    )


def test_the_flagships_recurrent_state_is_112_mib_a_sequence():
    assert sum(layer.state_bytes for layer in flagship("Q2_0").layers) // MIB == 112


@pytest.mark.parametrize(("quant", "vram", "ram"), list(itertools.product(SIZES, [(12,), (24,), (24, 24)], [32, 64])))
def test_flagship_plans_place_everything_and_exceed_nothing(quant, vram, ram):
    shape, pc = flagship(quant), machine(ram, *vram)
    plan = make_plan(shape, pc, EngineOptions())
    assert plan.total(RAM) <= pc.ram - 512 * MIB
    assert all(plan.total(gpu.name) <= gpu.free - 768 * MIB for gpu in pc.gpus)
    assert plan.size(Part.EXPERTS) == shape.expert_bytes and plan.size(Part.TABLE) == shape.table_bytes
    assert plan.gpu_layers == 49 and plan.context >= 8192 and 2048 <= plan.prefill <= 8192
    assert not plan.experts_on_host or all(plan.size(Part.EXPERT_CACHE, gpu.name) > GB for gpu in pc.gpus)
    assert (plan.size(Part.EXPERTS, DISK) > 0) == (ram == 32 and plan.experts_on_host)
    assert plan.pinned == (ram == 64 and plan.experts_on_host)
    pinned = sum(shape.layers[layer].expert_bytes for layer in plan.pinned_layers)
    assert not pinned or plan.total(RAM) - shape.expert_bytes + pinned + 4 * GIB <= pc.ram
    assert not (plan.size(Part.TABLE, RAM) and plan.size(Part.EXPERTS, DISK)), "experts come before the table"


def test_options_move_memory_as_they_say():
    shape, pc = flagship("Q2_0"), machine(128, 24)

    def plan(**options):
        return make_plan(shape, pc, EngineOptions(**{"max_context": 32_768, "prefill": 2048, **options}))

    assert plan().size(Part.TABLE, RAM) and plan(ple_io="disk").size(Part.TABLE, DISK)
    assert plan(kv="int8").size(Part.KV) == plan().size(Part.KV) * 34 // 64
    assert plan(spec=0).size(Part.STATE) * 4 == plan().size(Part.STATE)
    assert plan(expert_cache="1000").size(Part.EXPERT_CACHE) == 1000 * MIB and not plan(expert_cache="off").size(
        Part.EXPERT_CACHE
    )
    assert plan().size(Part.EXPERT_CACHE) - plan(vram_reserve_mib=1768).size(Part.EXPERT_CACHE) == 1000 * MIB
    assert plan(ram_budget_gib=10).size(Part.EXPERTS, RAM) == 10 * GIB


@pytest.mark.parametrize("free", [12, 12.4])
def test_a_12_gb_card_gives_the_flagships_experts_5_gb(free):
    plan = make_plan(flagship("Q2_0"), machine(64, free), EngineOptions(max_context=32_768))
    assert plan.size(Part.EXPERT_CACHE) >= 5 * GB and plan.total("CUDA0") <= free * GB - 768 * MIB
    assert plan.expert_engine == "strata" and plan.draft_tokens == 3 and plan.size(Part.PROJECTOR, "CUDA0")
    assert plan.cache_in_compute["CUDA0"] == plan.prefill_compute["CUDA0"] - plan.size(Part.COMPUTE, "CUDA0") > GB


def test_sequences_give_way_to_the_cache_only_by_default_and_on_a_small_card():
    def plan(vram, **options):
        return make_plan(flagship("Q2_0"), machine(64, vram), EngineOptions(max_context=32_768, **options))

    assert [plan(vram).sequences for vram in (24, 16, 10)] == [4, 2, 1]
    assert plan(10).size(Part.STATE) * 4 == plan(24).size(Part.STATE)
    assert plan(12, parallel=4).sequences == plan(12, spec=0).sequences == 4


def test_llama_cpps_cache_takes_none_of_the_compute_buffer():
    plan = make_plan(flagship("Q2_0"), machine(64, 12, name="Vulkan"), EngineOptions(max_context=32_768))
    assert plan.size(Part.EXPERT_CACHE) and plan.expert_engine == "llama" and not plan.cache_in_compute


def test_the_heads_experts_leave_the_gpu_unless_ram_is_shorter():
    shape, options = with_head(flagship("Q2_0")), EngineOptions(max_context=8192, spec=3)
    plan = make_plan(shape, machine(64, 12), options)
    assert plan.size(Part.DRAFT_HEAD, "CUDA0") < 1.2 * GB
    assert plan.size(Part.DRAFT_HEAD, RAM) >= shape.draft_expert_bytes
    assert 48 in plan.pinned_layers
    assert make_plan(shape, machine(5, 24), options).size(Part.DRAFT_HEAD, "CUDA0") > shape.draft_expert_bytes


def test_the_head_is_left_out_where_it_costs_more_than_it_gains_unless_it_is_asked_for():
    def plan(ram, vram, **options):
        return make_plan(with_head(flagship("Q2_0")), machine(ram, vram), EngineOptions(**options))

    roomy, cramped, asked = plan(64, 12), plan(12, 8), plan(12, 8, spec=3)
    assert roomy.size(Part.DRAFT_HEAD) and asked.size(Part.DRAFT_HEAD)
    assert not (roomy.head_problem or asked.head_problem)
    assert not cramped.size(Part.DRAFT_HEAD) and "--spec 3 keeps it" in cramped.head_problem and cramped.draft_tokens
    assert cramped.size(Part.EXPERTS, RAM) > asked.size(Part.EXPERTS, RAM) + 2 * GB
    assert plan(12, 8, mtp=Path("head.gguf")).size(Part.DRAFT_HEAD)


def test_a_head_that_does_not_fit_is_left_out_with_no_promise_that_a_flag_keeps_it():
    shape, pc = with_head(flagship("Q2_0")), machine(10)
    assert "no room" in make_plan(shape, pc, EngineOptions()).head_problem
    with pytest.raises(DoesNotFitError):
        make_plan(shape, pc, EngineOptions(spec=3))


def test_the_flagships_head_is_taken_to_gain_what_was_reported_for_it():
    shape, pc = with_head(flagship("Q2_0")), machine(64, 12)
    plan = make_plan(shape, pc, EngineOptions())
    places = {name: {**parts, Part.DRAFT_HEAD: 0} for name, parts in plan.places.items()}
    gain = typical_token_seconds(shape, replace(plan, places=places), pc) / typical_token_seconds(shape, plan, pc)
    assert gain == pytest.approx(1.6, abs=0.1)


def test_the_projector_leaves_a_card_where_it_would_slow_every_token():
    small, large = (make_plan(flagship("Q2_0"), machine(64, vram), EngineOptions()) for vram in (7, 12))
    assert small.size(Part.PROJECTOR, RAM) == large.size(Part.PROJECTOR, "CUDA0") > 0
    assert small.gpu_layers == 49 and small.size(Part.EXPERT_CACHE) > GB
    spec = SimpleNamespace(shape=flagship("Q2_0"), options=EngineOptions())
    assert "the projector runs on the CPU" in vram_shortage(spec, small) and not vram_shortage(spec, large)


def test_each_buffer_is_measured_for_the_number_of_requests_that_is_planned():
    shape = flagship("Q2_0")

    def measure(plan, options):
        buffers = estimate_buffers(shape, plan, options)
        return replace(buffers, compute={name: size * plan.sequences for name, size in buffers.compute.items()})

    options = EngineOptions(max_context=32_768, prefill=2048)
    lowered = make_plan(shape, machine(64, 12), options, measure)
    assert lowered.sequences < 4
    assert lowered == make_plan(shape, machine(64, 12), replace(options, parallel=lowered.sequences), measure)


def test_a_disk_tier_is_pinned_as_far_as_leaves_4_gib_to_page():
    pc = machine(32, 12)
    plan = make_plan(flagship("Q2_0"), pc, EngineOptions())
    assert 10 * GB < plan.pinned_tier <= plan.size(Part.EXPERTS, RAM) + pc.ram - plan.total(RAM) - 4 * GIB
    assert not make_plan(flagship("Q2_0"), pc, EngineOptions(expert_engine="llama")).pinned_tier


def test_kv_resident_gives_the_caches_room_to_the_experts():
    def plan(tokens):
        options = EngineOptions(max_context=131_072, kv_resident=tokens, parallel=1, prefill=2048)
        return make_plan(flagship("Q2_0"), machine(64, 16), options)

    whole, part = plan(None), plan(30_000)
    assert whole.size(Part.KV) * 20_000 <= part.size(Part.KV, "CUDA0") * 131_072 <= whole.size(Part.KV) * 30_000
    assert part.size(Part.KV) == whole.size(Part.KV) and len(part.kv_in_ram) == 10
    assert part.size(Part.EXPERT_CACHE) > whole.size(Part.EXPERT_CACHE) + 3 * GB
    assert plan(10**6) == whole


def test_as_many_layers_are_pinned_as_leave_4_gib_to_page():
    shape = flagship("Q2_0")
    ample = 96 if sys.platform == "win32" else 64  # Windows pins at most half of its RAM
    plans = [make_plan(shape, machine(ram, 12), EngineOptions()) for ram in (32, 38, ample)]
    assert not plans[0].pinned and 0 < len(plans[1].pinned_layers) < len(plans[2].pinned_layers) == 48


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.floats(3, 70), st.lists(st.floats(0.5, 30), min_size=1, max_size=2), st.sampled_from([None, 4096, 100_000]),
    st.sampled_from(["auto", "off", "500"]), st.booleans(),
)  # fmt: skip
def test_what_fits_with_llama_cpps_cache_and_four_sequences_fits_by_default(ram, vram, context, cache, has_head):
    shape, pc = with_head(flagship("Q2_0")) if has_head else flagship("Q2_0"), machine(ram, *vram)

    def plan(**options):
        try:
            return make_plan(shape, pc, EngineOptions(max_context=context, expert_cache=cache, **options))
        except DoesNotFitError:
            return None

    plain, default = plan(expert_engine="llama", parallel=4), plan()
    assert default or not plain
    if default:
        assert default.total(RAM) <= pc.ram and all(default.total(gpu.name) <= gpu.free for gpu in pc.gpus)
        assert not plain or default.gpu_layers >= plain.gpu_layers


def test_layers_follow_the_split_and_overflow_to_the_cpu():
    shape = flagship("Q2_0")
    assert make_plan(shape, machine(64, 24, 24), EngineOptions(tensor_split="3,1")).layer_places.count("CUDA1") == 12
    small = make_plan(shape, machine(64, 5), EngineOptions())
    assert 0 < small.gpu_layers < 49 and small.layer_places[0] == RAM and small.total("CUDA0") <= 5 * GB
    with pytest.raises(StrataError, match="3 shares for 2 GPUs"):
        make_plan(shape, machine(64, 24, 24), EngineOptions(tensor_split="1,1,1"))


def test_an_integrated_gpu_takes_its_memory_from_ram():
    pc = Machine(32 * GB, 8, (Gpu("MTL0", "chip", 24 * GB, 24 * GB, integrated=True),))
    plan = make_plan(flagship("Q2_0"), pc, EngineOptions())
    assert plan.total(RAM) + plan.total("MTL0") <= 32 * GB and not plan.size(Part.EXPERT_CACHE)


def test_what_does_not_fit_says_by_how_much_and_what_would():
    shape = flagship("Q2_0")
    with pytest.raises(DoesNotFitError, match=r"needs \d+\.\d GB more than RAM(.|\n)*would fit with --ple-io disk"):
        make_plan(shape, machine(32), EngineOptions(ple_io="ram"))
    with pytest.raises(DoesNotFitError, match=r"more than CUDA0(.|\n)*would fit with --expert-cache auto"):
        make_plan(shape, machine(64, 12), EngineOptions(expert_cache="20000"))
    with pytest.raises(DoesNotFitError, match="smaller quantization"):
        make_plan(shape, machine(4), EngineOptions())
    with pytest.raises(StrataError, match=r"at least 1\.32"):
        make_plan(shape, machine(32), EngineOptions(ram_budget_gib=0.5))


def test_the_advice_counts_from_the_scaled_context():
    shape, options = flagship("Q2_0"), EngineOptions(max_context=2**20, rope_scale=64)

    def advice(trained):
        with pytest.raises(DoesNotFitError, match="would fit with --max-context") as failure:
            make_plan(replace(shape, trained_context=trained), machine(24), options)
        return failure.value.advice

    assert advice(trained=2**14) == advice(trained=2**20)


def test_the_context_stays_within_the_models_own_unless_it_is_scaled():
    shape = replace(flagship("Q2_0"), trained_context=4096)
    assert make_plan(shape, machine(128), EngineOptions()).context == 4096
    with pytest.raises(StrataError, match="--rope-scale 3"):
        make_plan(shape, machine(128), EngineOptions(max_context=10_000))
    assert make_plan(shape, machine(128), EngineOptions(rope_scale=4)).context == 16_384


def test_a_containers_limits_are_honoured(tmp_path):
    (tmp_path / "memory.max").write_text("300000000\n")
    (tmp_path / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    assert (available_ram(tmp_path), usable_cores(tmp_path)) == (200_000_000, 1)


def test_a_picture_that_needs_attention_both_ways_fits_one_batch_unless_a_batch_is_asked_for():
    projector = Header({"general.architecture": "clip", "clip.projector_type": "gemma4v"}, (), 0)
    shape, pc = replace(flagship("Q2_0"), picture_batch=picture_batch(projector)), machine(128)
    assert make_plan(shape, pc, EngineOptions()).prefill == 1120
    assert make_plan(shape, pc, EngineOptions(prefill=256)).prefill == 256
