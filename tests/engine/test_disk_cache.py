"""Saved conversations, with no model."""

import errno
import json
import os
import random
import stat
import struct
import subprocess
import sys

import pytest
from xxhash import xxh3_64_intdigest

from strata_cli.engine.kv import file_format
from strata_cli.engine.kv.deletion import clean_cache
from strata_cli.engine.kv.folder import MAGIC, cache_folder, new_file_name, tag_of
from strata_cli.engine.types.events import PrefixSource
from strata_cli.engine.types.request import Landmark
from tests.support.simulation import KEY, Simulation, disk_tier

TALK = random.Random(0).choices(range(1000), k=1000)
MARKS = [Landmark(300, 4), Landmark(990, 8)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def started(folder, key=KEY, budget=10**6, **options):
    return Simulation(disk=disk_tier(folder, budget, rewinds=False, key=key), rewinds=False, **options)


@pytest.fixture
def saved(folder):
    simulation = started(folder)
    simulation.ask(TALK, landmarks=MARKS)
    simulation.save()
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
    places = [*range(len(MAGIC), 60, 3), *(rng.randrange(len(MAGIC), len(whole)) for _ in range(30))]
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places]
    for damaged in [*flipped, whole[:10], whole[:-1], whole + b"\0"]:
        saved.write_bytes(damaged)
        caplog.clear()
        assert started(folder, prefill=1000).ask([*TALK, 1]).cached == 0
        dropped += "Dropped the saved conversation" in caplog.text and not saved.exists()
    assert dropped == len(places) + 3


def test_a_file_that_is_open_when_it_is_dropped_goes_once_it_is_closed(folder, saved):
    disk = disk_tier(folder, 10**6, rewinds=False)
    with saved.open("rb"):
        disk.delete(lambda _: True)
        assert disk.wait(60)
    disk.retry_deletions()
    assert not saved.exists()


def test_another_models_file_is_left_alone_unless_it_goes_by_this_ones_name(folder, saved, caplog):
    other = "b" * 32
    assert started(folder, other).ask(TALK).cached == 0 and saved.exists()
    saved.rename(saved.with_name(saved.name.replace(KEY, other)))
    assert started(folder, other).ask(TALK).cached == 0
    assert "another model" in caplog.text and not list(folder.iterdir())


def test_a_longer_conversation_replaces_its_file_once_it_has_grown_enough(folder, saved):
    simulation = started(folder)
    simulation.ask(TALK + [7] * 100)
    simulation.save(thorough=False)
    assert list(folder.iterdir()) == [saved]
    simulation.save()
    assert len(list(folder.iterdir())) == 1 and not saved.exists()


def test_the_budget_evicts_what_is_cheapest_to_read_again(folder, saved):
    simulation = started(folder, budget=saved.stat().st_size * 2)
    for seed in range(1, 6):
        simulation.ask(random.Random(seed).choices(range(1000), k=300))
        simulation.save()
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
    simulation.save()
    assert "Could not save a conversation" in caplog.text and not list(folder.iterdir())
    simulation.ask([5] * 100)
    assert simulation.ask([*TALK, 1]).cached == 0


def test_a_folder_that_is_removed_or_cannot_be_made_fails_no_request(folder, saved, caplog):
    simulation = started(folder)
    saved.unlink()
    folder.rmdir()
    assert simulation.ask(TALK).cached == 0
    simulation.save()
    (again,) = folder.iterdir()
    blocked = started(again / "under a file")
    blocked.ask(TALK)
    blocked.save()
    assert "Can't use" in caplog.text


def used(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def talk(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def test_checkpoints_that_do_not_fit_the_budget_are_left_out(folder, saved):
    budget = int(saved.stat().st_size * 0.97)
    saved.unlink()
    simulation = started(folder, budget=budget)
    simulation.ask(TALK, landmarks=MARKS)
    simulation.save()
    assert 0 < used(folder) <= budget
    assert started(folder, budget=budget).ask([*TALK, 1]).cached == 1000


def test_whatever_the_budget_a_save_keeps_either_itself_or_all_the_others(folder, saved):
    whole, outcomes = saved.stat().st_size, set()
    for budget in range(whole // 2, whole + 1000, whole // 40):
        simulation = started(own := folder / str(budget), budget=budget)
        simulation.ask(talk(1, 300))
        simulation.save()
        (other,) = own.iterdir()
        simulation.ask(TALK, landmarks=MARKS)
        simulation.save()
        is_saved = started(own, budget=budget).ask([*TALK, 1]).cached == 1000
        assert used(own) <= budget and (is_saved or other.exists())
        outcomes.add(is_saved)
    assert outcomes == {True, False}


def test_older_and_shorter_conversations_do_not_evict_the_latest_at_shutdown(folder, saved):
    budget = saved.stat().st_size + 2000
    saved.unlink()
    simulation = started(folder, budget=budget)
    for seed in range(1, 4):
        simulation.ask(talk(seed, 300))
    simulation.ask(TALK, landmarks=MARKS)
    simulation.save()
    assert started(folder, budget=budget).ask([*TALK, 1]).cached == 1000


def test_a_file_that_another_server_evicted_is_saved_again(folder, saved):
    simulation = started(folder)
    simulation.ask([*TALK, 1])
    saved.unlink()
    simulation.save()
    assert started(folder).ask([*TALK, 1, 2]).cached == 1001


def test_a_killed_save_is_cleared_away_and_a_running_one_counts_against_the_budget(folder, saved):
    size, name = saved.stat().st_size, new_file_name(KEY, tag_of("pack"), tag_of(""), 1000).replace(".kv", ".partial")
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    running, killed = folder / name, folder / name.replace(f"-{os.getpid()}-", f"-{ended.pid}-")
    for path in (running, killed):
        path.write_bytes(saved.read_bytes())
    simulation = started(folder, budget=int(2.5 * size))
    assert set(folder.iterdir()) == {saved, running}
    simulation.ask(talk(1, 1000), landmarks=MARKS)
    simulation.save()
    assert running.exists() and not saved.exists() and size < used(folder) <= 2.5 * size


def test_the_number_of_files_has_no_cap(folder, saved):
    for _ in range(300):
        (folder / new_file_name("b" * 32, tag_of("pack"), tag_of(""), 1000)).write_bytes(MAGIC)
    simulation = started(folder)
    simulation.ask(talk(1, 300))
    simulation.save()
    assert len(list(folder.iterdir())) == 302


def test_a_file_of_version_1_is_reused_by_the_owner_alone_and_can_be_cleaned(home, saved):
    data, preamble = saved.read_bytes(), struct.Struct("<8sIIQ")
    end = preamble.size + preamble.unpack_from(data)[2]
    header = json.loads(data[preamble.size : end])
    fields = ("key", "gaps", "checkpoints", "branches", "settled", "turns", "sections")
    text = json.dumps({field: header[field] for field in fields}).encode()
    cache_folder().mkdir(parents=True)
    old = cache_folder() / f"{KEY}-0123456789ab-1000.kv"
    old.write_bytes(preamble.pack(b"STRATAKV", 1, len(text), xxh3_64_intdigest(text)) + text + data[end:])
    assert started(cache_folder()).ask([*TALK[:995], 1001]).cached == 990
    assert started(cache_folder()).ask([*TALK, 1], account="guest").cached == 0
    size = old.stat().st_size
    assert clean_cache() == size and not old.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_strangers_files_in_a_linked_folder_outlast_eviction_expiry_and_cleaning(home, tmp_path, saved):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    cache_folder().parent.mkdir(parents=True, exist_ok=True)
    cache_folder().symlink_to(theirs)
    old_name = f"{KEY}-0123456789ab-1000"
    for name in ("thesis.tex", "notes.kv", "film.partial", saved.name, f"{old_name}.kv", f"{old_name}.partial"):
        (theirs / name).write_text("theirs")
        os.utime(theirs / name, (0, 0))
    (theirs / "backup.kv").write_bytes(saved.read_bytes())
    (theirs / f"{KEY}-0123456789ab-1.kv").symlink_to(saved)
    (theirs / f"{KEY}-0123456789ab-2.kv").mkdir()
    (cache_folder().parent / "prefix-cache-deletions").write_text("theirs")

    def contents():
        return {path: path.is_dir() or path.read_bytes() for path in theirs.iterdir()}

    before, simulation = contents(), started(cache_folder(), budget=saved.stat().st_size)
    for seed in range(1, 5):
        simulation.ask(talk(seed, 600))
        simulation.save()
    assert clean_cache() > 0 and contents() == before
    assert (cache_folder().parent / "prefix-cache-deletions").read_text() == "theirs"
