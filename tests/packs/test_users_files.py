"""STRATA_HOME may be a folder full of the user's own things. No command changes or deletes any of them."""

import os
import random
import re
import sqlite3
import sys
import time
from contextlib import closing

import pytest
import typer

from strata_cli.base.errors import StrataError
from strata_cli.commands.main import app
from strata_cli.planning.profile import write_profile
from tests.support.checkpoints import write_checkpoint
from tests.support.mock_hub import COMMIT
from tests.support.program import serving, strata

DOWNLOAD = f"downloads/maker--Small-GGUF--Q8_0--{COMMIT[:12]}"
CACHE_FILE = f"{'a' * 32}-{'b' * 12}-100"
# Each folder that Strata uses, and names in it that Strata uses or looks for.
NAMES = {
    "": [
        "last-model", "pack-history.json", "pack-history.lock", "packs.lock", "calibration.json", "calibration.lock",
        "gpu-checks.json", "gpu-checks.lock", "chats.sqlite", "chats.sqlite-journal",
    ],
    "staging": ["model.gguf", "f16.gguf", "mmproj.gguf", "pack.json", "strata-inventory.json"],
    "staging-2": ["strata-inventory.json"],
    "downloads": ["holiday--photos", "a--b--Q8_0--0123456789ab"],
    DOWNLOAD: ["a-Q8_0.gguf", "a-Q8_0.gguf.part", "a-Q8_0.gguf.done", "config.json", "strata-inventory.json"],
    "packs": ["small-q8_0", "tuned-f16-old"],
    "packs/textures": ["pack.json", "profile.json", "model.gguf"],
    "prefix-cache": [f"{CACHE_FILE}.kv", f"{CACHE_FILE}.partial", "thesis.kv"],
    "prefix-cache-deletions": ["all", "notes"],
    "servers": ["minecraft.json", "minecraft.lock", "4000001.json", "4000001.lock", "4000001.stop"],
    "logs": [f"serve-20200101-0000{second:02}-abcd.log" for second in range(12)],
    "codex": ["mine.json"],
    "gpu-check-abcd1234": ["model.gguf"],
}  # fmt: skip


def put_file(path, rng):
    texts = ["{}", '{"format": 1, "players": 20}', "Dear diary\n", "[1, 2]"]
    if path.suffix == ".sqlite" and rng.random() < 0.7:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE recipes (name)")
    else:
        path.write_text(rng.choice(texts))
    os.utime(path, (1e9, 1e9))  # old enough for anything that expires


def fill(home, outside, seed):
    """From one seed to the next, each name takes the next kind: a file, a link, a link to nothing, or a folder."""
    rng = random.Random(seed)
    outside.mkdir()
    for index, (folder, names) in enumerate(NAMES.items()):
        if folder and (index + seed) % 2:
            (outside / str(index)).mkdir()
            (home / folder).symlink_to(outside / str(index))
        (home / folder).mkdir(exist_ok=True)
        for number, name in enumerate(names):
            path, target = home / folder / name, outside / f"{index}-{name}"
            kind = ("file", "link", "file", "link to nothing", "file", "folder")[(number + seed) % 6]
            if kind == "folder":
                path.mkdir()
                put_file(path / "inside.txt", rng)
            elif kind == "file":
                put_file(path, rng)
            else:
                path.symlink_to(target)
                if kind == "link":
                    put_file(target, rng)


def state_of(path):
    if path.is_symlink():
        return os.readlink(path), path.exists()
    if path.is_file():
        return path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode
    return path.is_dir()


def every_command():
    commands = typer.main.get_command(app).commands
    return {name for name in commands if name != "models"} | {f"models {name}" for name in commands["models"].commands}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize("seed", [0, 1])
def test_no_command_touches_a_strangers_files(home, tmp_path, tiny, empty_hub, monkeypatch, seed):
    fill(home, outside := tmp_path / "outside", seed)
    before = {path: state_of(path) for folder in (home, outside) for path in folder.rglob("*")}
    empty_hub.files = {"a-Q8_0.gguf": tiny.read_bytes()}
    (agent := tmp_path / "bin/codex").parent.mkdir()
    agent.write_text("#!/bin/sh\n")
    agent.chmod(0o755)
    monkeypatch.setenv("PATH", f"{agent.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    monkeypatch.setenv("STRATA_DISK_CACHE_GIB", "1")
    monkeypatch.setenv("STRATA_THREADS", "1")
    ran = {"serve"}

    def run(command, *arguments, may_refuse=False):
        result = strata(*command.split(), *arguments)
        assert "Traceback" not in result.stderr and (may_refuse or not result.returncode), (command, result.stderr)
        assert [path for path, state in before.items() if state_of(path) != state] == [], command
        ran.add(command)
        return result.stdout.strip()

    run("pack", tiny, "--name", "mine")
    downloaded = run("pack", empty_hub.repository)
    for weights in (0, 1):
        run("pack", write_checkpoint(tmp_path / "tuned", weights), "--quant", "F16")
    with serving("mine") as server:
        server.ok("/v1/completions", prompt="abc" * 200, max_tokens=1)
        run("chat", "-c", "-p", "Hi", "--max-tokens", 2, may_refuse=True)  # the chats' file is taken
        run("connect", "codex", may_refuse=True)
        run("launch", "codex", "--max-context", 4096, may_refuse=True)
        run("monitor", may_refuse=True)  # there is no terminal
        for command in ("status", "logs", "stop"):
            run(command)
    run("bench", "mine", "--calibrate", may_refuse=True)  # there may be no GPU
    for command in ("doctor", "models list", "models show"):
        run(command)
    run("models verify", downloaded)
    run("completion", "bash")
    for old, new in (("textures", "taken-over"), (downloaded, "textures")):
        run("models rename", old, new, may_refuse=True)
    run("models rename", downloaded, "renamed")
    run("models remove", "renamed")
    run("models remove", "textures", may_refuse=True)
    run("models clean")

    assert ran == every_command()
    made = {re.sub(r"-\d+(?=\.|$)", "", name) for name in os.listdir(home)}
    assert made <= {re.sub(r"-\d+$", "", name) for name in (*NAMES, *NAMES[""])}, "a name that this test doesn't take"


def test_removing_a_pack_leaves_what_the_user_has_put_in_its_folder(shelf, tmp_path):
    pack = shelf.pack(write_checkpoint(tmp_path / "tuned"))
    model, profile = pack.folder / "model.gguf", pack.folder / "profile.json"
    model.write_bytes(bytes(model.stat().st_size))
    os.utime(model, (2e9, 2e9))
    profile.write_text('{"name": "Ann"}')
    with pytest.raises(FileExistsError):
        write_profile(profile, "llama", [[1]])
    assert shelf.store.remove(pack.name, shelf) == [model, profile]


def test_a_pack_that_was_copied_is_still_removed_whole(shelf, tmp_path):
    pack = shelf.pack(write_checkpoint(tmp_path / "tuned"))
    os.utime(pack.folder / "model.gguf", (2e9, 2e9))
    write_profile(pack.folder / "profile.json", "llama", [[1]])
    assert shelf.store.remove(pack.name, shelf) == [] and not pack.folder.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_link_to_a_pack_is_run_but_not_followed_to_delete(shelf, tmp_path):
    pack = shelf.pack(write_checkpoint(tmp_path / "tuned"))
    pack.folder.symlink_to(pack.folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(StrataError, match="is a link"):
        shelf.store.remove(pack.name, shelf)
    assert shelf.run(pack.name).shards().tensors


def test_what_a_killed_process_left_is_cleaned_around_the_users_file(shelf, home):
    with shelf.store.writing(shelf) as staging:
        pass
    staging.claim(["f16.gguf"])
    (staging.path / "f16.gguf").write_bytes(bytes(10**5))
    (staging.path / "notes.txt").write_text("mine")
    assert shelf.store.delete_unfinished(shelf)["staging"] >= 10**5
    assert os.listdir(home / "staging") == ["notes.txt"]


def test_older_weights_moved_over_a_packs_own_are_left(shelf, tmp_path):
    model = shelf.pack(write_checkpoint(tmp_path / "tuned")).folder / "model.gguf"
    (mine := tmp_path / "mine.gguf").write_bytes(bytes(model.stat().st_size))  # a fine-tune has its base's size
    os.utime(mine, (1e9, 1e9))
    time.sleep(0.05)  # file times advance in ticks
    mine.replace(model)
    assert shelf.store.remove("tuned-q8_0", shelf) == [model]


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere an open file can be deleted")
def test_a_pack_in_use_stays_a_pack_until_its_weights_can_be_deleted(shelf, tmp_path):
    pack = shelf.pack(write_checkpoint(tmp_path / "tuned"))
    with (pack.folder / "model.gguf").open("rb"), pytest.raises(StrataError, match="strata stop"):
        shelf.store.remove(pack.name, shelf)
    assert shelf.store.require(pack.name).shards().tensors
    assert shelf.store.remove(pack.name, shelf) == [] and not pack.folder.exists()


def test_a_newer_stratas_pack_is_not_removed_in_part(shelf, tmp_path):
    pack = shelf.pack(write_checkpoint(tmp_path / "tuned"))
    pack.manifest.model_copy(update={"format": 2}).save(pack.folder)
    with pytest.raises(StrataError, match="newer Strata"):
        shelf.store.remove(pack.name, shelf)
    assert sorted(os.listdir(pack.folder)) == ["model.gguf", "pack.json"]
