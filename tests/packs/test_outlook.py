"""The estimate of speed that comes before a download. Its arithmetic is tested here, and never the clock."""

import json
import os
from types import SimpleNamespace

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import format_size
from strata_cli.commands import pack_report
from strata_cli.commands.pack_report import PackReport
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.llama.measure.bandwidth import disk_bandwidth
from strata_cli.packs import packer as packer_module
from strata_cli.packs.convert.preview import preview_header
from strata_cli.packs.header import read_header
from strata_cli.packs.packer import Packer
from strata_cli.planning.encoder_spec import encoder_spec
from strata_cli.planning.machine import Gpu, Machine
from strata_cli.planning.plan import DISK, GIB, MIB, Part, make_plan
from strata_cli.planning.shape import model_shape
from strata_cli.planning.shortage import vram_shortage
from strata_cli.planning.speed import estimate_speed, miss_rate
from tests.support.encoders import TinyBert
from tests.support.program import succeeds

GRANITE = {"model_type": "granitemoe", "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24}
GRANITE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
GRANITE |= {"vocab_size": 49155, "max_position_embeddings": 4096, "tie_word_embeddings": True}


def shape_of(**changes):
    return model_shape([preview_header(GRANITE | changes, 820 * 10**6)])


def estimate(memory=24e9, disk=4e9, gpus=(), **options):
    shape, machine = shape_of(), Machine(16 * GIB, 2, gpus)
    plan = make_plan(shape, machine, EngineOptions(**options))
    return estimate_speed(shape, plan, machine, memory, disk if plan.size(Part.EXPERTS, DISK) else None)


@pytest.mark.parametrize(("budget", "measured"), [(None, 57), (0.35, 25), (0.18, 15)])
def test_the_range_holds_what_granite_reached_with_such_memory_and_such_a_disk(budget, measured):
    speed = estimate(ram_budget_gib=budget)
    assert speed.low < measured < speed.high


def test_its_ends_stay_within_a_factor_of_two_when_rounded():
    ranges = [estimate(memory=1e7 * 1.03**step) for step in range(400)]
    assert all(0 < speed.low < speed.high <= 2 * speed.low for speed in ranges)


def test_each_tier_counts():
    card = (Gpu("CUDA0", "A card", 8 * GIB, 8 * GIB),)
    slowest_first = [
        estimate(ram_budget_gib=0.2, disk=1e8),
        estimate(ram_budget_gib=0.2),
        estimate(),
        estimate(gpus=card, expert_cache="off"),
        estimate(gpus=card, expert_cache="400"),
        estimate(gpus=card),
    ]
    assert [speed.high for speed in slowest_first] == sorted({speed.high for speed in slowest_first})


@pytest.mark.parametrize(
    ("free_mib", "words"),
    [([], ""), ([8192], ""), ([700], "CUDA0 has too little"), ([1050], "of 24 layers"), ([700, 8192], "is not used")],
)
def test_a_gpu_that_is_dropped_for_want_of_vram_is_named(free_mib, words):
    gpus = tuple(Gpu(f"CUDA{number}", "A card", free * MIB, 8 * GIB) for number, free in enumerate(free_mib))
    spec = SimpleNamespace(shape=shape_of(), options=EngineOptions())
    said = vram_shortage(spec, make_plan(spec.shape, Machine(16 * GIB, 2, gpus), spec.options))
    assert words in said and bool(words) == bool(said)


@pytest.mark.parametrize(("cached", "traced"), [(0, 1), (64, 0.33), (128, 0.19), (512, 0)])
def test_misses_follow_the_flagships_traces(cached, traced):
    shape = shape_of(num_local_experts=512, num_experts_per_tok=10)
    assert miss_rate(shape, shape.expert_bytes * cached / 512) == pytest.approx(traced, abs=0.025)


def test_measuring_a_disk_leaves_nothing_and_a_failure_is_named(tmp_path):
    (folder := tmp_path / "drive").mkdir()
    assert disk_bandwidth(folder) > 0 and not os.listdir(folder)
    reason = "(File not found|The system cannot find)" if os.name == "nt" else "No such file"
    with pytest.raises(StrataError, match=f"can't be measured: {reason}"):
        disk_bandwidth(folder / "gone")


def test_the_outlook_comes_before_the_question_and_before_any_weights(shelf, empty_hub, write_gguf, monkeypatch):
    empty_hub.files = {"a-Q8_0.gguf": write_gguf("a.gguf").read_bytes()}
    monkeypatch.setattr(packer_module, "LARGE_DOWNLOAD_BYTES", 1)
    with pytest.raises(StrataError, match=r"was not started\.\nQ8_0 is slow"):
        Packer(None, shelf, outlook=lambda source: f"{source.quant} is slow").obtain(empty_hub.repository)
    assert empty_hub.sent == 0


@pytest.mark.slow
def test_each_size_is_listed_with_its_speed_and_what_would_stay_on_disk(empty_hub, tiny, home):
    empty_hub.files = {f"a-{quant}.gguf": tiny.read_bytes() for quant in ("Q4_0", "Q8_0")}
    shape = model_shape([read_header(tiny)])
    budget = {"STRATA_RAM_BUDGET_GIB": str(2.1 * shape.largest_expert_layer / GIB)}
    listing = succeeds("pack", empty_hub.repository, "--json", env=budget)
    sizes = json.loads(listing.stdout)["downloads"]
    assert len(sizes) == 2 and "a disk" in listing.stderr and not home.exists()
    for size in sizes:
        low, high = size["estimated_tokens_per_second"]
        assert 0 < low < high and 0 < size["expert_bytes_on_disk"] < shape.expert_bytes


@pytest.mark.parametrize(("kind", "role"), [("mean_tokens", "embedding"), ("reranker", "reranking")])
def test_an_encoder_is_given_its_role_and_its_memory_and_no_speed(shelf, empty_hub, monkeypatch, capsys, kind, role):
    monkeypatch.setattr(pack_report, "find_machine", lambda _: Machine(16 * GIB, 2, ()))
    empty_hub.files = TinyBert(kind).files()
    source, pack = shelf.packer.find(empty_hub.repository), shelf.pack(empty_hub.repository)
    needed = encoder_spec(pack, role, EngineOptions(), on_gpu=False).memory_bytes
    for found in (source, pack):
        PackReport(TerminalReporter(), as_json=False).preview(found)
        _, said = capsys.readouterr().out.splitlines()
        assert said == f"It is for {role}, and needs about {format_size(needed)} of RAM beside a chat model."
    PackReport(TerminalReporter(), as_json=True).list_choices([source])
    (size,) = json.loads(capsys.readouterr().out)["downloads"]
    assert size["estimated_tokens_per_second"] is None and size["placement"].startswith(f"for {role}")
