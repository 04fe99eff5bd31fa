"""Granite on the disk tier and on RPC devices, which stand in for GPUs."""

import os
import sys
from dataclasses import replace

import psutil
import pytest

from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.expert_use import UNCOUNTED
from strata_cli.engine.types.events import FinishReason
from strata_cli.llama.failures import OutOfMemoryError
from strata_cli.planning.plan import DISK, GIB, MIB, RAM, Part
from strata_cli.planning.profile import model_name, read_profile, write_profile
from tests.support.engines import complete, load, mean_kl_divergence, spec_of
from tests.support.logits import logits_of
from tests.support.program import ROOT, fails, serving
from tests.support.rig import Rig
from tests.support.rpc_device import free_port, rpc_device

TEXT = (ROOT / "LICENSE").read_text()
PROMPT = "A short history of the bicycle:"
PROCESS_BYTES = 150 * MIB  # Python, llama.cpp and the vocabulary, for which the plan keeps a reserve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_cpu(granite):
    return logits_of(spec_of(granite), TEXT, 2, 96)[0]


@pytest.fixture(scope="module")
def forty_percent(granite):
    return 0.4 * spec_of(granite).shape.expert_bytes


def planned_ram(plan):
    return plan.total(RAM) - plan.size(Part.PREFIX_CACHE)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_gpu_cache_agrees_with_the_cpu_with_hits_uploads_and_cpu_misses(granite, on_cpu, forty_percent, devices):
    with rpc_device() as (first, _), rpc_device() as (second, _):
        options = {"rpc": ",".join([first, second][:devices]), "tensor_split": ",".join("1" * devices)}
        spec = spec_of(granite, expert_cache=str(int(forty_percent / MIB)), pcie_frac=0.5, threads=1, **options)
        logits, counters, (hits, misses, left_to_cpu) = logits_of(spec, TEXT, 2, 96)
    assert mean_kl_divergence(on_cpu, logits) < 0.01
    assert hits > 0 and misses > left_to_cpu > 0
    assert counters["routes"] >= left_to_cpu, "Strata's kernels compute the CPU's share"


def test_a_ram_budget_changes_no_output_and_holds(granite, forty_percent):
    with load(granite, spec=0) as model:
        expected = complete(model, PROMPT * 8, max_tokens=12)
    with load(granite, spec=0, ram_budget_gib=forty_percent / GIB) as model:
        reply, plan, status = complete(model, PROMPT * 8, max_tokens=12), model.engine.info.plan, model.engine.status()
    assert reply.scores == expected.scores
    assert plan.size(Part.EXPERTS, DISK) > 0 and status.tiers["disk_misses"] > 0
    assert 0 < reply.finish.expert_hit_rate < 1 == expected.finish.expert_hit_rate
    assert status.resident_bytes < planned_ram(plan) + PROCESS_BYTES


def test_reading_ahead_foresees_misses_and_wastes_under_a_fifth(home, granite, forty_percent):
    shape = spec_of(granite).shape
    with load(granite, spec=0, ram_budget_gib=forty_percent / GIB) as model:
        complete(model, PROMPT, max_tokens=64, ignore_eos=True)
        counters = model.engine.status().tiers
    missed = counters["disk_misses"] * shape.expert_bytes / shape.experts / len(shape.layers)
    assert counters["foreseen_misses"] > counters["disk_misses"] / 4
    assert missed <= counters["disk_bytes"] < 1.2 * missed


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere llama.cpp reads the whole file")
def test_a_start_reads_little_more_than_it_keeps_in_ram(home, granite, forty_percent):
    spec = spec_of(granite, spec=0, ram_budget_gib=forty_percent / GIB)
    with granite.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    with Rig(granite, spec=0, ram_budget_gib=forty_percent / GIB):
        read = psutil.Process().io_counters().read_bytes - before
    assert read < 1.2 * (granite.stat().st_size - spec.shape.expert_bytes + forty_percent)


@pytest.mark.skipif(sys.platform != "linux", reason="it swaps a file descriptor")
def test_a_read_error_fails_the_request_and_the_engine_goes_on(home, tiny):
    with Rig(tiny, ram_budget_gib=0.6 * spec_of(tiny).shape.expert_bytes / GIB) as rig, open(os.devnull) as empty:
        (descriptor,) = (file.fd for file in psutil.Process().open_files() if file.path == str(tiny))
        working = os.dup(descriptor)
        os.dup2(empty.fileno(), descriptor)
        failed = rig.finish(rig.ask("abc", max_tokens=3))
        os.dup2(working, descriptor)
        os.close(working)
        later = rig.finish(rig.ask("abc", max_tokens=3))
    assert failed.finish.reason is FinishReason.FAILED and not failed.finish.refused and not failed.text
    assert "can't read an expert" in failed.finish.detail
    assert later.text == "def" and later.finish.cached_tokens == 0


def test_a_ram_budget_holds_beside_a_gpu(home, granite, forty_percent):
    with rpc_device() as (endpoint, _):
        options = {
            "rpc": endpoint,
            "expert_cache": str(int(forty_percent / MIB)),
            "pcie_frac": 0.5,
            "threads": 1,
            "spec": 0,
        }
        with load(granite, **options) as model:
            expected = complete(model, PROMPT, max_tokens=16)
        with load(granite, ram_budget_gib=forty_percent / GIB, **options) as model:
            reply, plan, status = complete(model, PROMPT, max_tokens=16), model.engine.info.plan, model.engine.status()
    assert reply.scores == expected.scores and status.tiers["disk_misses"] > 0
    assert status.resident_bytes < planned_ram(plan) + PROCESS_BYTES
    assert 0 < reply.finish.expert_hit_rate < 1 and reply.finish.experts.gpu > 0
    assert not model.engine.spec.profile.exists(), "llama.cpp's cache hides the busy experts"


def test_an_unreachable_or_lost_device_is_a_clear_error(tiny):
    assert "Can't reach the RPC device" in fails("chat", tiny, "-p", "Hi", "--rpc", f"127.0.0.1:{free_port()}")
    with rpc_device() as (endpoint, process), load(tiny, rpc=endpoint) as model:
        assert complete(model, "abc", max_tokens=3).text == "def"
        assert model.engine.info.plan.size(Part.EXPERTS, "RPC0"), "experts that fit stay on the GPU for good"
        process.kill()
        finish = complete(model, "xyz", max_tokens=3).finish
        assert finish.reason is FinishReason.FAILED and "RPC" in finish.detail
        with pytest.raises(EngineError, match="Can't reach"):
            complete(model, "abc", max_tokens=3)


def test_stratas_gpu_cache_falls_back_with_a_message_where_there_is_no_cuda(tiny):
    with rpc_device() as (endpoint, _), load(tiny, rpc=endpoint, expert_cache="1", expert_engine="strata") as model:
        assert model.engine.info.plan.expert_engine == "llama" and "needs CUDA devices" in model.engine.info.notices[0]
        assert complete(model, "abc", max_tokens=3).text == "def"


def test_a_failed_allocation_shrinks_the_plan(granite, monkeypatch):
    from strata_cli.llama import loader as module
    from strata_cli.llama.model import Model

    real, contexts = module.Context, []

    def short_of_memory(handle, parameters, pool):
        contexts.append(parameters.n_ctx)
        if parameters.n_ctx > 40_000:
            raise OutOfMemoryError("no room for the KV cache")
        return real(handle, parameters, pool)

    monkeypatch.setattr(module, "Context", short_of_memory)
    spec = spec_of(granite)
    if psutil.virtual_memory().available < 8 * GIB:
        pytest.skip("too little RAM for the largest context")
    model = Model(replace(spec, options=replace(spec.options, max_context=None)), lambda _: None)
    model.context.close()
    assert contexts[0] == 65_536 and model.plan.context == contexts[-1] <= 32_768
    assert "Memory ran out" in model.info().notices[0]


def test_a_disk_tier_that_cant_open_names_the_option_to_change(tiny, monkeypatch, request):
    from strata_cli.llama.kernels import Kernels
    from strata_cli.llama.model import Model

    open_disk_tier = Kernels.open_disk_tier

    def open_with_one_byte(kernels, _):
        request.addfinalizer(kernels.close_tiers)
        open_disk_tier(kernels, 1)

    monkeypatch.setattr(Kernels, "open_disk_tier", open_with_one_byte)
    with pytest.raises(EngineError, match=r"less than one layer's experts.\nTry another --ram-budget-gib") as failure:
        Model(spec_of(tiny, ram_budget_gib=0.001), lambda _: None)
    assert not isinstance(failure.value, OutOfMemoryError)


def test_a_profile_must_fit_the_model(tiny, tmp_path):
    path, name = tmp_path / "profile.json", model_name(spec_of(tiny).shards.header)
    write_profile(path, name, [[1] * 8] * 4)
    load(tiny, expert_profile=path).close()
    for owner, experts, problem in (
        (name, 7, "4 layers of 8 experts"),
        ("qwen35moe Other", 8, "is for qwen35moe Other"),
    ):
        write_profile(path, owner, [[1] * experts] * 4)
        with pytest.raises(StrataError, match=problem):
            load(tiny, expert_profile=path)


def test_the_saved_profile_warms_ram_at_the_next_start(home, granite, forty_percent):
    replies = []
    for _ in range(2):
        with load(granite, spec=0, ram_budget_gib=forty_percent / GIB) as model:
            replies.append(complete(model, "Rain", max_tokens=2))
    cold, warm = (reply.finish.experts for reply in replies)
    assert replies[0].scores == replies[1].scores
    assert warm.ram + warm.disk == cold.ram + cold.disk and warm.disk < cold.disk / 2


def test_the_profile_is_saved_while_a_reply_is_still_running(home, tiny, monkeypatch):
    monkeypatch.setattr("strata_cli.llama.paging.expert_tiers._PROFILE_SECONDS", -1)
    spec = spec_of(tiny)
    with Rig(tiny, spec=0, ram_budget_gib=0.9 * spec.shape.expert_bytes / GIB) as rig:
        rig.model.tiers.save_profile(now=True)
        assert not spec.profile.exists(), "there is nothing to save yet"
        rig.ask("abc", max_tokens=50)
        rig.step()
        rig.model.tiers.save_profile()
    counts = read_profile(spec.profile, model_name(spec.shards.header), len(spec.shape.layers), spec.shape.experts)
    assert sum(counts[0]) == len("abc") * spec.shape.experts_used


def test_figures_that_were_not_counted_are_absent(tiny):
    with load(tiny, backend="ggml") as model:
        assert complete(model, "abc", max_tokens=3).finish.experts == UNCOUNTED
    with rpc_device() as (endpoint, _), load(tiny, rpc=endpoint) as model:
        finish = complete(model, "abc", max_tokens=3).finish
    assert finish.experts.gpu is None and finish.expert_hit_rate is None and finish.experts.ram == 0


@pytest.mark.parametrize(
    ("stored", "kept"),
    [('{"format": 2}', True), ("my notes", True), ('{"format": 1, "model": "x", "counts": [[3', False)],
)
def test_a_newer_profile_and_a_users_file_are_left_alone_and_a_damaged_profile_replaced(home, tiny, stored, kept):
    spec = spec_of(tiny)
    spec.profile.write_text(stored)
    with load(tiny, ram_budget_gib=0.9 * spec.shape.expert_bytes / GIB) as model:
        assert complete(model, "abc", max_tokens=3).text == "def"
    assert (spec.profile.read_text() == stored) == kept


def test_routes_by_tier_and_bytes_read_reach_the_metrics_and_the_log(home, granite, forty_percent):
    shape = spec_of(granite).shape
    with serving(granite, "--ram-budget-gib", forty_percent / GIB, "--max-context", 512, "--spec", 0) as server:
        server.ok("/v1/completions", prompt=[500], max_tokens=8, ignore_eos=True)
        metrics = server.metrics()
        line = next(line for line in server.log().splitlines() if "from_disk=" in line)
    ram, disk = (metrics[f'strata_expert_routes_total{{tier="{tier}"}}'] for tier in ("ram", "disk"))
    read = metrics['strata_expert_moved_bytes_total{tier="disk"}']
    assert ram > 0 and ram + disk == 8 * len(shape.layers) * shape.experts_used
    assert 1 <= read / (disk * shape.expert_bytes / shape.experts / len(shape.layers)) < 1.25
    assert f"gpu=0 ram={ram:.0f} disk={disk:.0f} to_gpu=0.0MB from_disk={read / 1e6:.1f}MB" in line
