"""The time left of a long prompt, on a clock that the test turns."""

import random
from types import SimpleNamespace

import pytest

from strata_cli.base import progress
from strata_cli.base.progress import TaskProgress

TOTAL, BATCH = 32_768, 512


@pytest.fixture
def estimate(monkeypatch):
    """Reads a prompt up to `position`. Returns the time left that is shown, over the true one."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def read(seconds_at, position, cached=0, delays=lambda start: 0):
        task = TaskProgress.reading(TOTAL, cached)
        for start in range(cached, position, BATCH):
            clock.now += BATCH * seconds_at(start + BATCH / 2) + delays(start)
            task.update(start + BATCH)
        assert f"{progress.format_duration(task.seconds_left())} left" in task.describe()
        return task.seconds_left() / sum(map(seconds_at, range(position, TOTAL)))

    return read


def slowing(position):
    return (1 + position / 3000) / 400


@pytest.mark.parametrize(("cached", "position"), [(0, 2048), (0, 16_384), (0, 32_256), (20_480, 24_576)])
def test_it_allows_for_the_slowing_down(estimate, cached, position):
    assert estimate(slowing, position, cached) == pytest.approx(1, abs=0.01)


def test_a_steady_rate_holds(estimate):
    assert estimate(lambda _: 1 / 100, 4096) == pytest.approx(1)


@pytest.mark.parametrize("paused_at", [0, 4096, 7680])
def test_one_slow_batch_is_not_taken_for_a_trend(estimate, paused_at):
    for seconds_at in (slowing, lambda _: 1 / 200):
        assert estimate(seconds_at, 8192, delays=lambda start: 5 * (start == paused_at)) == pytest.approx(1, abs=0.15)


def test_uneven_batches_leave_it_near_the_truth(estimate):
    for noise in map(random.Random, range(20)):
        ratio = estimate(slowing, 6144, delays=lambda _, noise=noise: noise.uniform(-0.2, 0.2))
        assert ratio == pytest.approx(1, abs=0.2)


def test_a_prompt_that_speeds_up_is_not_expected_to_go_on_so(estimate):
    assert 1 < estimate(lambda position: max(8192 - position, 4096) / 10**6, 4096) < 2
