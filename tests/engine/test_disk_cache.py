"""Saved conversations, with no model."""

import errno
import os
import random
import stat
import sys

import pytest

from strata_cli.engine.kv import file_format
from strata_cli.engine.kv.disk import DiskTier
from strata_cli.engine.types.events import PrefixSource
from strata_cli.engine.types.request import Landmark
from tests.support.simulation import Simulation

TALK = random.Random(0).choices(range(1000), k=1000)
MARKS = [Landmark(300, 4), Landmark(990, 8)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def started(folder, key="key", budget=10**6, **options):
    return Simulation(disk=DiskTier(folder, key, budget, rewinds=False), rewinds=False, **options)


def save(simulation, thorough=True):
    for _ in simulation.store.offloader.save_to_disk(thorough=thorough):
        assert simulation.store.offloader.disk.wait(60)


@pytest.fixture
def saved(folder):
    simulation = started(folder)
    simulation.ask(TALK, landmarks=MARKS)
    save(simulation)
    (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize(("shared", "reused"), [(1000, 1000), (995, 990), (400, 300)])
def test_a_conversation_comes_back_with_its_checkpoints(folder, saved, shared, reused):
    reply = started(folder).ask([*TALK[:shared], 1001, 1002])
    assert (reply.cached, reply.reuse.source) == (reused, PrefixSource.DISK)


@pytest.mark.skipif(sys.platform == "win32", reason="the user's profile folder keeps others out there")
def test_only_the_owner_can_read_it(folder, saved):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, saved)] == [0o700, 0o600]


def test_any_damage_is_noticed_and_the_file_dropped(folder, saved, caplog):
    whole, rng, dropped = saved.read_bytes(), random.Random(1), 0
    places = [*range(0, 60, 3), *(rng.randrange(len(whole)) for _ in range(30))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, b"", whole[:10], whole[:-1], whole + b"\0"]:
        saved.write_bytes(damaged)
        caplog.clear()
        assert started(folder, prefill=1000).ask([*TALK, 1]).cached == 0
        dropped += "Dropped the saved conversation" in caplog.text and not saved.exists()
    assert dropped == len(places) + 4


def test_another_models_file_is_left_alone_unless_it_goes_by_this_ones_name(folder, saved, caplog):
    assert started(folder, "other").ask(TALK).cached == 0 and saved.exists()
    saved.rename(saved.with_name("other-0-1000.kv"))
    assert started(folder, "other").ask(TALK).cached == 0
    assert "another model" in caplog.text and not list(folder.iterdir())


def test_a_longer_conversation_replaces_its_file_once_it_has_grown_enough(folder, saved):
    simulation = started(folder)
    simulation.ask(TALK + [7] * 100)
    save(simulation, thorough=False)
    assert list(folder.iterdir()) == [saved]
    save(simulation)
    assert len(list(folder.iterdir())) == 1 and not saved.exists()


def test_the_budget_evicts_what_is_cheapest_to_read_again(folder, saved):
    simulation = started(folder, budget=saved.stat().st_size * 2)
    for seed in range(1, 6):
        simulation.ask(random.Random(seed).choices(range(1000), k=300))
        save(simulation)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= saved.stat().st_size * 2
    assert len(list(folder.iterdir())) > 2


def test_with_no_ram_a_conversation_that_loses_its_slot_goes_to_disk(folder):
    simulation = started(folder, slots=1, ram=0)
    main = simulation.ask(simulation.ask(TALK).tokens + [3] * 50)
    simulation.ask([5] * 100)
    again = simulation.ask(main.tokens)
    assert (again.cached, again.reuse.source) == (len(main.tokens) - 1, PrefixSource.DISK)


def test_a_full_disk_fails_no_request_and_leaves_no_file(folder, monkeypatch, caplog):
    def fill(file, *_):
        file.write(b"a start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_format, "write", fill)
    simulation = started(folder, slots=1, ram=0)
    simulation.ask(TALK)
    save(simulation)
    assert "Could not save a conversation" in caplog.text and not list(folder.iterdir())
    simulation.ask([5] * 100)
    assert simulation.ask([*TALK, 1]).cached == 0


def test_a_folder_that_is_removed_or_cannot_be_made_fails_no_request(folder, saved, caplog):
    simulation = started(folder)
    saved.unlink()
    folder.rmdir()
    assert simulation.ask(TALK).cached == 0
    save(simulation)
    (again,) = folder.iterdir()
    blocked = started(again / "under a file")
    blocked.ask(TALK)
    save(blocked)
    assert "Can't use" in caplog.text
