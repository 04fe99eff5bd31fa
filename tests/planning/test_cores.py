"""How many threads are used."""

import sys
from types import SimpleNamespace

import pytest

from strata_cli.planning import load, machine


def cores_of(tmp_path, monkeypatch, cpus, allowed=None):
    """`cpus` has the core and the top frequency of each logical CPU."""
    for number, (core, frequency) in enumerate(cpus):
        siblings = ",".join(str(other) for other, (its_core, _) in enumerate(cpus) if its_core == core)
        for name, text in (("topology/thread_siblings_list", siblings), ("cpufreq/cpuinfo_max_freq", frequency)):
            path = tmp_path / f"cpu{number}" / name
            path.parent.mkdir(parents=True)
            path.write_text(f"{text}\n")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: set(allowed or range(len(cpus))))
    monkeypatch.setattr(sys, "platform", "linux")
    return machine.usable_cores(tmp_path, tmp_path)


EIGHT_CORES = [(number % 8, 5000) for number in range(16)]
HYBRID = [(number // 2, 5100) for number in range(12)] + [(6 + n, 3800) for n in range(8)] + [(14, 2500), (15, 2500)]


@pytest.mark.parametrize(
    ("cpus", "allowed", "cores"),
    [(EIGHT_CORES, None, 8), (EIGHT_CORES, {0, 1, 8, 9}, 2), (HYBRID, None, 14), (HYBRID, {20, 21}, 2)],
)
def test_one_thread_for_each_physical_core_that_is_allowed_and_not_slow(tmp_path, monkeypatch, cpus, allowed, cores):
    assert cores_of(tmp_path, monkeypatch, cpus, allowed) == cores


@pytest.mark.parametrize(("quota", "cores"), [(350_000, 3), (20_000, 1), (-1, 8)])
def test_the_quota_of_an_older_container_is_honoured(tmp_path, monkeypatch, quota, cores):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text(f"{quota}\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert cores_of(tmp_path, monkeypatch, EIGHT_CORES) == cores


def counts_under(loads, most, cpus, seconds=1.0):
    """The count after each stretch in which other programs keep that many cores busy."""
    now = [load.Usage(0, 0, cpus)]
    cores, counts = load.FreeCores(most, lambda: now[0], lambda: now[0].wall), []
    for busy in loads:
        now[0] = load.Usage(now[0].wall + seconds, now[0].others + busy * seconds, cpus)
        counts.append(cores.count())
    return counts


def test_threads_give_way_to_other_programs_and_come_back():
    assert counts_under([0.1, 0.1, 0.5, 0.5, 2, 0.05], most=2, cpus=2) == [2, 2, 2, 1, 1, 2]
    assert counts_under([1, 1, 3.1, 7.9, 8, 0], most=8, cpus=8) == [8, 7, 7, 5, 1, 8]


def test_spare_logical_cpus_take_other_programs_first():
    assert counts_under([8, 8, 10, 10], most=8, cpus=16) == [8, 8, 8, 6]


def test_a_moment_is_too_short_to_go_by():
    assert counts_under([1] * 6, most=2, cpus=2, seconds=0.08) == [2] * 5 + [1]
    assert counts_under([0, 1, 0, 1], most=2, cpus=2) == [2] * 4


def test_a_system_that_counts_nothing_keeps_every_thread():
    assert counts_under([-2, -1], most=2, cpus=2) == [2, 2]


def test_only_other_programs_time_on_the_allowed_cpus_is_counted(monkeypatch):
    times = [SimpleNamespace(user=user, system=1, nice=2, idle=500) for user in (10, 20, 40)]
    monkeypatch.setattr(load.psutil, "cpu_times", lambda percpu: times)
    monkeypatch.setattr(load.time, "process_time", lambda: 6)
    monkeypatch.setattr(load, "allowed_cpus", lambda: {0, 2})
    usage = load.read_usage()
    assert (usage.others, usage.cpus) == (13 + 43 - 6, 2)
