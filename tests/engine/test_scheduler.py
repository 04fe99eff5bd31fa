"""The scheduler and the prefix store, with no model."""

import itertools
import random

import pytest

from strata_cli.engine.kv import index
from strata_cli.engine.kv.prefix import common_prefix
from strata_cli.engine.types.events import PrefixSource, Reuse
from strata_cli.engine.types.request import Landmark
from tests.support.simulation import Simulation, disk_tier

KINDS = {
    "dense": {},
    "hybrid": {"rewinds": False},
    "unshared": {"rewinds": False, "shares_cells": False},
    "narrow window": {"rewinds": False, "window": 128},
    "wide window": {"rewinds": False, "window": 280},
}
both_kinds = pytest.mark.parametrize("rewinds", [True, False])


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def a_prompt(rng, earlier, capacity):
    """New, or an earlier sequence that is gone on with, cut short or left in its middle."""
    base = rng.choice(earlier).tokens if earlier and rng.random() < 0.8 else []
    kept = rng.choice([len(base), len(base), rng.randint(0, len(base))])
    return (base[:kept] + text(rng.random(), rng.choice([0, 1, 20, 90, 300])))[: capacity - 1] or [1]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_no_cell_is_leaked_or_counted_twice_and_every_request_ends(kind, seed, tmp_path):
    """Each step checks that the store's count is the cache's, and that a sequence sees exactly its own tokens."""
    rng, rewinds = random.Random(seed), KINDS[kind].get("rewinds", True)
    capacity, disk = rng.choice([300, 700]), disk_tier(tmp_path, 40_000, rewinds=rewinds) if seed % 2 else None
    sizes = {"slots": rng.choice([1, 2, 4]), "prefill": rng.choice([7, 64, 200]), "ram": rng.choice([0, 5000, 10**6])}
    simulation, sequences, cancelled = Simulation(capacity=capacity, disk=disk, **sizes, **KINDS[kind]), [], set()
    for _ in range(250):
        if rng.random() < 0.12:
            prompt = a_prompt(rng, sequences, capacity)
            marks = [Landmark(rng.randrange(len(prompt)), rng.choice([0, 4])) for _ in range(rng.randrange(4))]
            sequences.append(simulation.add(prompt, min(rng.choice([1, 5, 120]), capacity - len(prompt)), marks))
        if sequences and rng.random() < 0.04:
            cancelled.add(victim := rng.choice(sequences[-5:]))
            victim.finished = True
        if disk and not simulation.scheduler.running:
            list(simulation.store.offloader.save_to_disk(thorough=True))
        simulation.step(wrong_drafts=rng.choice([0, 0, 3]))
        assert not disk or disk.wait(60)
    simulation.finish()
    assert len(sequences) > 10 and all(each in cancelled or each.tokens_left == 0 for each in sequences)
    assert simulation.store.make_room(capacity) and simulation.memory.used == 0


@both_kinds
def test_a_full_cache_preempts_the_youngest_who_then_goes_on_from_ram(rewinds):
    simulation = Simulation(capacity=400, rewinds=rewinds)
    sequences, preempted = [simulation.add(text(seed, 40), 200) for seed in range(3)], set()
    while not all(sequence.finished for sequence in sequences):
        simulation.step()
        preempted |= {task.sequence for task in simulation.scheduler.waiting if task.reuse}
    assert preempted == set(sequences[1:]) and simulation.computed == 3 * 239


def test_a_short_prompt_starts_in_the_next_step_and_cannot_starve_a_long_one():
    simulation = Simulation(capacity=8192, prefill=256)
    long, steps = simulation.add(text(0, 4000)), 0
    while not long.finished:
        simulation.step()
        short = simulation.add(text(steps + 1, 150))
        simulation.step()
        steps += 2
        assert short.finished
    assert steps <= 4000 / 64


def test_a_request_that_waits_for_cells_is_overtaken_only_a_few_times():
    simulation = Simulation(capacity=1000)
    simulation.add(text(0, 100), 30)
    simulation.step()
    large, others = simulation.add(text(1, 950)), []
    while not large.finished:
        others.append(simulation.add(text(len(others) + 2, 20), 30))
        simulation.step()
        assert len(others) < 200
    assert 0 < sum(other.finished for other in others) <= 8


@both_kinds
def test_requests_that_arrive_together_read_their_shared_prefix_once_and_hold_it_once(rewinds):
    simulation = Simulation(capacity=2000, rewinds=rewinds)
    sequences = [simulation.add(text(0, 1200) + text(seed, 40), 100) for seed in (1, 2, 3, 4)]
    together = 0
    while not all(sequence.finished for sequence in sequences):
        together = max(together, len(simulation.step()))
    assert together == 4 and [each.cached for each in sequences] == [0, 1200, 1200, 1200]


@pytest.mark.parametrize("together", [True, False])
def test_each_branch_of_a_shared_prefix_takes_a_window_of_its_own(together):
    simulation, chats = Simulation(capacity=1000, rewinds=False, window=400), []
    for seed in range(1, 7):
        chats.append(simulation.add(text(0, 500) + text(seed, 60), 30, [Landmark(500, 4), Landmark(559, 8)]))
        if not together:
            simulation.finish()
    simulation.finish()
    assert [chat.cached for chat in chats] == [0] + [500] * 5 and simulation.computed == 500 + 6 * 89


@both_kinds
def test_side_requests_give_way_to_the_conversation_but_a_dead_one_does_not_stay_for_ever(rewinds):
    simulation = Simulation(slots=2, ram=20_000 * (not rewinds), rewinds=rewinds)
    main = simulation.ask(text(0, 3000))
    for seed in range(1, 20):
        simulation.ask(text(seed, 100))
    assert simulation.ask(main.tokens + text(99, 50)).cached == 3000
    for seed in range(100, 300):
        simulation.ask(text(seed, 100))
    assert simulation.store.cells_used == 200


def test_a_conversation_that_cannot_be_offloaded_gives_up_only_its_end():
    simulation = Simulation(capacity=4000, ram=0)
    main = simulation.ask(text(0, 3900))
    simulation.ask(text(1, 200))
    assert simulation.ask(main.tokens).cached == 3900 - 256


def test_checkpoints_stand_at_landmarks_and_where_prompts_were_seen_to_diverge():
    simulation, head = Simulation(rewinds=False, capacity=8192), text(0, 1500)
    marks = [Landmark(700, 4, 1), Landmark(1400, 0, 2), Landmark(1590, 8, 2)]
    simulation.ask(head + text(1, 100), landmarks=marks)
    assert simulation.ask(head[:700] + text(2, 50)).cached == 700
    second = simulation.ask(head[:1300] + text(3, 300), landmarks=marks)
    assert 1024 <= second.cached < 1300 and second.reuse == Reuse(PrefixSource.SLOT, 1300, 1)
    assert simulation.ask(head[:1300] + text(4, 300)).cached == 1300


def test_old_checkpoints_are_thinned_evenly_and_the_head_stays():
    simulation, tokens = Simulation(rewinds=False, capacity=16_384, prefill=512), text(0, 130)
    for turn in range(60):
        tokens += text(turn + 1, 150)
        simulation.ask(tokens, landmarks=[Landmark(130, 4), Landmark(len(tokens) - 5, 8)])
    ends = sorted(simulation.store.slots.idle[0].checkpoints)
    assert len(ends) == 24 and ends[0] == 130 and ends[-1] == len(tokens) - 5
    assert max(later - earlier for earlier, later in itertools.pairwise(ends)) <= 750


@both_kinds
def test_finding_a_prefix_compares_no_more_with_many_stored_than_with_few(rewinds, monkeypatch):
    def comparisons(stored):
        simulation, calls = Simulation(slots=1, rewinds=rewinds), []
        for seed in range(stored):
            simulation.ask(text(0, 40) + text(seed + 1, 40), landmarks=[Landmark(40, 4), Landmark(79, 8)])
        with monkeypatch.context() as patch:
            patch.setattr(index, "common_prefix", lambda *pair: (calls.append(pair), common_prefix(*pair))[1])
            assert simulation.ask(text(0, 40) + text(3, 40) + [5], 20).cached == 80
        assert len(simulation.store.offloader.ram.snapshots) >= stored - 1
        return len(calls)

    assert comparisons(200) == comparisons(8) > 0
