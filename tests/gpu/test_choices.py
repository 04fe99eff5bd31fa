"""What is chosen and remembered for a GPU. None of it needs one."""

import hashlib
import json
import random
from itertools import pairwise, repeat

import numpy as np
import pytest

from strata_cli.base.child import Child
from strata_cli.engine.speculative.policy import DraftPolicy, WindowPolicy
from strata_cli.llama.gpu.calibration import choose
from strata_cli.llama.gpu.self_check import problem_with
from strata_cli.llama.gpu.speeds import speeds_for
from strata_cli.llama.parent.gpu_records import Calibration, GpuRecords, Trial, record_crash
from strata_cli.planning.machine import processor_name
from strata_cli.planning.plan import ExpertEngine
from tests.support.engines import spec_of

STRATA, LLAMA = ExpertEngine.STRATA, ExpertEngine.LLAMA


@pytest.fixture
def records(home, tiny):
    return GpuRecords(spec_of(tiny), ("A card",))


def test_stratas_engine_is_chosen_only_where_it_clearly_wins():
    llama = [Trial(LLAMA, 0.1, 30), Trial(LLAMA, 0.6, 40)]
    chosen = [choose([*llama, Trial(STRATA, 0.25, speed)]) for speed in (20, 40.5, 50)]
    assert [(each.engine, each.pcie_frac) for each in chosen] == [("llama", 0.6), ("llama", 0.6), ("strata", 0.25)]
    assert chosen[2].pcie_frac_for(LLAMA) == 0.6


def test_an_engine_that_writes_a_little_faster_and_reads_far_slower_is_not_chosen():
    assert choose([Trial(LLAMA, 0.6, 40, 500), Trial(STRATA, None, 44, 200)]).engine == "llama"
    assert choose([Trial(LLAMA, 0.6, 40, 500), Trial(STRATA, None, 39, 900)]).engine == "strata"


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_pcie_frac_stands_for_speeds_at_which_the_bus_takes_that_share(tiny, share):
    assert speeds_for(share, spec_of(tiny).shape).pcie_frac == pytest.approx(share, abs=1e-6)


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_one_wrong_token_fails_the_self_check(wrong):
    expected = np.random.default_rng(0).standard_normal((40, 100), np.float32)
    found = expected * np.float32(1.05)
    assert not problem_with({"tokens": found}, {"tokens": expected})
    found[17] = wrong
    assert "logits for tokens differ" in problem_with({"tokens": found}, {"tokens": expected})


def test_a_self_checks_result_is_kept_by_build_and_a_calibration_is_not(home, tiny):
    old, new = (GpuRecords(spec_of(tiny), ("A card",), [f"libcuda.so.{driver}"]) for driver in (580, 590))
    old.note_check("")
    old.note_calibration(Calibration(STRATA, None, (Trial(STRATA, None, 40, 900),)))
    assert (old.check_problem(), new.check_problem()) == ("", None)
    assert new.calibration().trials == (Trial(STRATA, None, 40, 900),)


def test_the_first_releases_calibrations_open_whole_and_are_kept(records, home, tiny):
    records.note_calibration(Calibration(LLAMA, None))
    path = home / "calibration.json"
    shape = spec_of(tiny).shape
    identity = ["0.1.0", processor_name(), ["A card"], ["qwen35moe", shape.expert_bytes, shape.bytes_per_token]]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
    trials = [["llama", 0.6, 40.0], ["strata", None, 20.0]]
    fields = ("engine", "pcie_frac", "tokens_per_second")
    old = {"engine": "llama", "pcie_frac": 0.6, "trials": [dict(zip(fields, each, strict=True)) for each in trials]}
    path.write_text(json.dumps({"format": 1, "results": {key: old, "another": old}}))
    assert records.calibration() == Calibration(LLAMA, 0.6, tuple(Trial(*each) for each in trials))
    records.note_calibration(Calibration(STRATA, 0.5))
    assert json.loads(path.read_text())["results"]["another"] == old


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "results": 3}', '{"format": "x"}', "[" * 10**5])
def test_damaged_records_are_measured_again(records, home, text):
    for name in ("calibration.json", "gpu-checks.json"):
        (home / name).write_text(text)
    assert records.calibration() is None and records.check_problem() is None
    records.note_check("")
    assert records.check_problem() == ""
    assert (home / "gpu-checks.json").read_text() == text or text.startswith('{"format": 1')


def test_a_newer_stratas_records_are_left_alone(records, home):
    (home / "calibration.json").write_text('{"format": 2, "results": 1}')
    records.note_calibration(Calibration(STRATA, 0.5))
    assert (home / "calibration.json").read_text() == '{"format": 2, "results": 1}'


def test_only_a_death_during_the_self_check_is_recorded_as_its_failure(records, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 1234)
    records.note_check("")
    assert not record_crash(1234, "SIGSEGV")
    records.begin_check()
    assert not record_crash(99, "SIGSEGV") and records.check_problem() is None
    assert record_crash(1234, "SIGSEGV") and records.check_problem() == "it crashed (SIGSEGV)"
    assert not record_crash(1234, "SIGSEGV")
    records.begin_check()
    records.note_check(None)
    assert not record_crash(1234, "SIGSEGV") and records.check_problem() is None


def test_a_kill_during_the_self_check_is_no_failure_unless_it_had_hung(records, monkeypatch):
    child = Child("strata_cli.llama.parent.in_child")
    child.kill()
    monkeypatch.setattr("os.getpid", lambda: child.pid)
    records.begin_check()
    assert not record_crash(child.pid, child.cause_of_death()) and records.check_problem() is None
    assert not record_crash(child.pid, "SIGSEGV"), "a later process may get the same id"
    records.note_hang("it hung")
    assert record_crash(child.pid, child.cause_of_death()) and records.check_problem() == "it hung"


def simulate(policy, rebuild):
    """A head of wavering confidence, on a GPU that takes `rebuild` plain steps more for two steps after a change."""
    chance, lengths, tokens, seconds = random.Random(1), [0, 0], 0, 0
    for step in range(2000):
        levels = [chance.choice((2, 5, 6, 7, 7)) for _ in range(8)]
        guesses, length = policy.choose(iter((0, ("head", level)) for level in levels), 7 * (step > 5))
        right = [chance.random() < (level + 0.5) / 8 for level in levels[: len(guesses)]]
        for (_, kind), was_right in zip(guesses, right, strict=True):
            policy.note_guess(kind, right=was_right)
        took = 1 + 0.15 * length + rebuild * (lengths[-2:] != [length, length])
        policy.note_step(1, length, took)
        lengths.append(length)
        tokens, seconds = tokens + 1 + [*right[:length], False].index(False), seconds + took
    return tokens / seconds, lengths


def test_drafts_on_a_gpu_keep_to_few_lengths_and_weigh_a_rebuild():
    def changes(lengths):
        return sum(one != other for one, other in pairwise(lengths))

    (speed, lengths), (unaware_speed, _) = simulate(WindowPolicy(0.3), 1.5), simulate(DraftPolicy(0.3), 1.5)
    assert set(lengths) <= {0, 1, 3, 7} and speed > max(1.3, 1.3 * unaware_speed)
    assert changes(lengths) < 40 < changes(simulate(WindowPolicy(0.3), 0)[1])


def test_several_sequences_drafts_add_up_to_few_totals():
    policy = WindowPolicy(0.3)
    assert [policy.fit(lengths) for lengths in ([3, 3], [3, 0], [7, 1, 1], [3, 1])] == [
        [3, 3],
        [3, 0],
        [5, 1, 1],
        [2, 1],
    ]
    assert policy.choose(repeat((0, ("head", 7))), 2)[1] == 1


def test_a_window_that_has_stopped_paying_is_left():
    policy, lengths = WindowPolicy(0.3), []
    for level in [7] * 20 + [0] * 20:
        lengths.append(policy.choose(repeat((0, ("head", level))), 3)[1])
        policy.note_step(1, lengths[-1], 1 + 0.25 * lengths[-1])
    assert lengths[:21] == [3] * 21 and lengths[-10:] == [0] * 10
