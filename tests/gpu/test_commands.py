"""The real program on the stand-in for CUDA: serving, the self-check, calibration and `bench --gpu-check`."""

import json
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.bench.gpu_check import check_gpu, describe, fitting_geometry
from strata_cli.bench.shaped_model import Geometry
from strata_cli.llama.failures import ExpertReadError
from strata_cli.llama.parent.gpu_records import GpuRecords
from strata_cli.planning.machine import Gpu, Machine
from tests.support import gpu_scenes
from tests.support.engines import spec_of
from tests.support.program import fails, serving, succeeds
from tests.support.rpc_device import rpc_device
from tests.support.tiny import CHAIN

pytestmark = pytest.mark.slow

SMALL = ("--expert-cache", 1, "--max-context", 512, "--threads", 1)
GEOMETRY = Geometry(4, experts=128, hidden=256, width=64, heads=6, vocabulary=512)


def chat(model, *flags):
    """What it says at start, on one line."""
    return " ".join(succeeds("chat", model, *SMALL, *flags, "-p", "a", "--max-tokens", 2).stderr.split())


def stored_problems(home):
    return [check["problem"] for check in json.loads((home / "gpu-checks.json").read_text())["results"].values()]


def test_granite_answers_through_the_engine(granite, gpu):
    cache = spec_of(granite).shape.expert_bytes * 2 // 5 // 2**20
    flags = ("--expert-engine", "strata", "--expert-cache", cache, "--max-context", 512, "--temperature", 0)
    answer = succeeds("chat", granite, *flags, "-p", "What is the capital of France?", "--max-tokens", 12)
    assert "Paris" in answer.stdout and "Strata's GPU cache" in answer.stderr


def test_a_hybrid_drafts_for_four_streams_on_two_cards_with_a_disk_below(gpu, tiny, monkeypatch):
    monkeypatch.setenv("GGML_CUDA_DEVICES", "2")
    flags = ("--expert-engine", "strata", "--expert-cache", 1, "--ram-budget-gib", 0.001, "--kv-resident", 512)
    prompts = [(CHAIN * 12)[start:end] for start, end in ((0, 5), (7, 20), (3, 700), (30, 31))]
    with (
        serving(tiny, *flags, "--max-context", 2048, "--parallel", 4, "--threads", 1) as server,
        ThreadPoolExecutor() as pool,
    ):
        replies = list(pool.map(lambda text: server.ok("/v1/completions", prompt=text, max_tokens=60), prompts))
        counters, metrics = server.engine_status()["tiers"], server.metrics()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["choices"][0]["text"] == (CHAIN * 2)[CHAIN.index(prompt[-1]) + 1 :][:60]
    assert min(counters[name] for name in ("gpu_hits", "gpu_staged_blocks", "disk_routes")) > 0
    assert any(value > 0 for name, value in metrics.items() if "accepted" in name)


@pytest.mark.parametrize(("fault", "words"), [("rare", "differ from the plain path's"), ("crash", "illegal memory")])
def test_a_failed_self_check_falls_back_says_so_and_is_remembered(gpu, noise, monkeypatch, fault, words):
    monkeypatch.setenv("STUB_CUDA_FAULT", fault)
    first = chat(noise, "--expert-engine", "strata")
    monkeypatch.delenv("STUB_CUDA_FAULT")
    for said in (first, chat(noise, "--expert-engine", "strata")):
        assert "failed its self-check" in said and words in said and "llama.cpp's GPU cache" in said


@pytest.mark.parametrize(("fault", "count"), [("", 8), ("rare", 3)])
def test_sound_self_checks_pass_and_one_wrong_token_in_twenty_fails_each(gpu, shaped, monkeypatch, fault, count):
    """Rounding often flips this model's routers, since its activations are quantized and its routes are many."""
    monkeypatch.setenv("STUB_CUDA_FAULT", fault)
    problems = gpu_scenes.play(gpu_scenes.self_checks, gpu_scenes.on_gpu(shaped[4], 3, pcie_frac=0.3), count)
    assert [bool(problem) for problem in problems] == [bool(fault)] * count, problems


def test_another_build_is_checked_again(gpu, noise, home, stand_in):
    chat(noise, "--expert-engine", "strata")
    chat(noise, "--expert-engine", "strata")
    assert stored_problems(home) == [""]
    (stand_in / "site/strata_cli/llama/strata_kernels.so").touch()
    chat(noise, "--expert-engine", "strata")
    assert stored_problems(home) == ["", ""]


def test_a_self_check_that_hangs_ends_the_process_and_is_remembered(gpu, noise, monkeypatch):
    monkeypatch.setenv("STUB_CUDA_FAULT", "hang")
    with pytest.raises(BrokenProcessPool):
        gpu_scenes.play(gpu_scenes.impatient_start, spec_of(noise, expert_engine="strata", expert_cache="1"))
    assert "it had not ended after" in chat(noise, "--expert-engine", "strata")


def test_a_late_step_in_the_self_check_is_tried_again(gpu, noise, home):
    spec = spec_of(noise, expert_engine="strata", expert_cache="1")
    info = gpu_scenes.play(gpu_scenes.start_with_late_steps, spec, 2)
    assert (info.plan.expert_engine, info.notices) == ("strata", ())
    assert stored_problems(home) == [""]


def test_a_self_check_whose_steps_are_all_late_is_not_remembered_as_a_failure(gpu, noise, home):
    spec = spec_of(noise, expert_cache="1", max_context=512, threads=1)
    info = gpu_scenes.play(gpu_scenes.start_with_late_steps, spec, 100)
    assert info.plan.expert_engine == "llama" and "The next start tries it again" in info.notices[0]
    assert stored_problems(home) == [None]
    assert "self-check" not in chat(noise)
    assert stored_problems(home) == [""] and GpuRecords(spec, info.gpus).calibration().has_tried("strata")


def test_a_failed_read_during_the_calibration_is_an_error_and_nothing_is_remembered(gpu, noise, home):
    with pytest.raises(ExpertReadError):
        gpu_scenes.play(gpu_scenes.start_with_a_failed_read_in_llamas_trial, spec_of(noise, expert_cache="1"))
    assert not (home / "calibration.json").exists()


def test_the_first_start_calibrates_both_engines_and_later_ones_use_the_result(gpu, noise, home):
    assert "Calibrated for this machine" in chat(noise)
    (first,) = json.loads((home / "calibration.json").read_text())["results"].values()
    assert {trial["engine"] for trial in first["trials"]} == {"llama", "strata"}
    assert all(trial["prompt_tokens_per_second"] > 0 for trial in first["trials"])
    checks = home / "gpu-checks.json"
    checks.write_text(checks.read_text().replace('"problem": ""', '"problem": "it once failed"'))
    result = json.loads(succeeds("bench", noise, *SMALL, "--calibrate", "--json").stdout)
    again, whose = chat(noise), {"strata": "Strata's", "llama": "llama.cpp's"}[result["engine"]]
    assert len(result["trials"]) == 6 and "Calibrated" not in again and stored_problems(home) == [""]
    assert f"{whose} GPU cache" in again
    assert result["engine"] == "strata" or f"--pcie-frac {result['pcie_frac']:g}" in again


def test_another_kind_of_gpu_gets_llamas_cache_calibrated(home, tiny):
    with rpc_device() as (endpoint, _):
        assert "Calibrated for this machine and model: --expert-engine llama" in chat(tiny, "--rpc", endpoint)
        assert "it needs CUDA devices" not in chat(tiny, "--rpc", endpoint)
        assert "it needs CUDA devices" in chat(tiny, "--rpc", endpoint, "--expert-engine", "strata")
    assert "nothing to calibrate" in fails("bench", tiny, "--calibrate")


def test_the_gpu_check_passes_on_a_sound_device_and_leaves_nothing(gpu, home):
    report = check_gpu(EngineOptions(threads=1, prefill=300), Reporter(), GEOMETRY)
    assert report["passed"] and list(report["engines"]) == ["plain", "llama", "strata"], describe(report)
    assert 0 < report["engines"]["strata"]["logit_error"] < 0.1
    assert "batches of 300, tok/s" in describe(report) and json.dumps(report) and not list(home.iterdir())


def test_the_gpu_check_reports_a_faulty_device(gpu, monkeypatch):
    monkeypatch.setenv("STUB_CUDA_FAULT", "rows")
    text = describe(check_gpu(EngineOptions(threads=1, prefill=64), Reporter(), GEOMETRY))
    assert "strata: Strata's GPU expert engine failed its self-check" in text and text.endswith("The check failed.")


def test_the_gpu_check_needs_a_gpu_and_no_model(home):
    assert "no GPU to check" in fails("bench", "--gpu-check", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "writes its own model" in fails("bench", "--gpu-check", "model.gguf")


@pytest.mark.parametrize(("ram", "vram", "size"), [(64, 12, (16, 512)), (16, 8, (8, 512)), (6, 4, (4, 128))])
def test_the_checks_model_fits_the_machine(ram, vram, size):
    geometry = fitting_geometry(Machine(ram * 2**30, 8, (Gpu("CUDA0", "", vram * 2**30, vram * 2**30),)))
    assert (geometry.layers, geometry.experts) == size
