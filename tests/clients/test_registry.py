"""Finding and stopping servers. A small process stands in for one wherever no model is needed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import typer
from filelock import FileLock

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Message, Turn
from strata_cli.clients import registry, remote
from strata_cli.clients.logs import find_log, new_log
from strata_cli.clients.registry import RunningServer, registered, running_servers, stop_server, the_server
from strata_cli.commands import servers
from strata_cli.engine.types.events import FinishReason
from tests.support.links import make_link
from tests.support.program import UNDER_WINE, eventually, fails, is_gone, serving, succeeds
from tests.support.scripted import ScriptedModel, scripted_server

SERVER = RunningServer(os.getpid(), "http://127.0.0.1:9", "mine", 2048, 1, False, None, "mine.log")
STAND_IN = """
import os, signal, sys, time
from strata_cli.clients import registry
registry._STOPS_BY_FILE |= "by-file" in sys.argv
sys.stdout.reconfigure(newline="\\n")
signal.signal(signal.SIGTERM, signal.SIG_IGN if "deaf" in sys.argv else signal.default_int_handler)
facts = dict(word.split("=") for word in sys.argv if "=" in word)
server = registry.RunningServer(os.getpid(), "http://127.0.0.1:9", "mine", 2048, 1, False, None, "", **facts)
with registry.registered(server):
    try:
        print("ready", flush=True)
        while True:
            time.sleep(0.02)
    except KeyboardInterrupt:
        print("saved")
"""


@contextmanager
def stand_in(*words):
    with subprocess.Popen([sys.executable, "-c", STAND_IN, "serve", *words], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def suspend(pid):
    if UNDER_WINE:
        pytest.skip("Wine doesn't say that a process is suspended")
    psutil.Process(pid).suspend()
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in files}


def forbid(monkeypatch, module, function, is_forbidden):
    """Permissions don't bind root, whom CI runs as."""
    real = getattr(module, function)

    def guarded(path, *arguments, **options):
        if is_forbidden(Path(path), *arguments):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, *arguments, **options)

    monkeypatch.setattr(module, function, guarded)


@pytest.mark.parametrize("with_links", [False, True])
def test_a_strangers_files_outlive_servers_and_their_logs(home, tmp_path, with_links):
    pid, oldest = os.getpid(), "logs/serve-20000101-000000"
    names = ["servers/minecraft.json", "servers/1.json", f"servers/{pid}.json", f"servers/{pid}-2.lock"]
    for name in [*names, "servers/1.lock", "logs/serve-web.log", f"{oldest}-aaaa.log"]:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("" if name == "servers/1.lock" else '{"format": 1, "pid": 1}')
    (tmp_path / "kept.log").write_text("Log of a server of Strata 0.2.0\n")
    if with_links:
        make_link(home / f"{oldest}-bbbb.log", tmp_path / "kept.log")
        make_link(home / f"servers/{pid}-3.lock", tmp_path / "absent")
    before = contents(tmp_path)
    with pytest.raises(StrataError, match="No server has run"):
        find_log(None)
    with registered(SERVER):
        assert running_servers() == [SERVER]
        logs = [new_log() for _ in range(14)]
    after = contents(tmp_path)
    assert before.items() <= after.items()
    assert len(after.keys() - before.keys()) == 11 and after.keys() - before.keys() <= set(logs)


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_folders_name_that_is_taken_is_left_alone(home, tmp_path, kind):
    home.mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in ("servers", "logs"):
        if kind == "link":
            make_link(home / name, elsewhere)
        else:
            (home / name).write_text("mine")
    with registered(SERVER):
        assert running_servers() == [SERVER] and new_log().parent == home / "logs-2"
        assert not any(elsewhere.iterdir())


def test_logs_of_earlier_releases_are_still_found_and_rotated(home):
    (old := home / "logs" / "serve-20200101-000000-abcd.log").parent.mkdir(parents=True)
    old.write_text("Loading mine...\n2020-01-01 00:00:00 Serving mine at http://127.0.0.1:8080\n")
    assert find_log(None) == (old, False)
    for _ in range(11):
        new_log()
    assert not old.exists()


def test_a_crashed_servers_files_are_deleted(home):
    with stand_in() as process:
        process.kill()
        process.wait()
    assert running_servers() == [] and contents(home) == {}


def test_a_server_is_found_in_a_read_only_home(home, monkeypatch):
    with registered(SERVER), monkeypatch.context() as patch:
        forbid(patch, os, "open", lambda path, flags, *_: flags & (os.O_WRONLY | os.O_RDWR))
        forbid(patch, Path, "open", lambda path, mode="r", *_: mode not in ("r", "rb"))
        forbid(patch, Path, "unlink", lambda path: True)
        assert the_server(None) == SERVER


@pytest.mark.parametrize("command", [servers.status, servers.stop, servers.logs, lambda: the_server(None)])
@pytest.mark.parametrize("hidden", ["folder", "record", "format"])
def test_no_command_says_that_none_is_running_if_it_cannot_tell(home, monkeypatch, capsys, command, hidden):
    with registered(SERVER), monkeypatch.context() as patch:
        (record,) = home.glob("servers/*.json")
        if hidden == "folder":
            forbid(patch, os, "listdir", lambda path: path == record.parent)
        elif hidden == "record":
            forbid(patch, Path, "open", lambda path, *_: path == record)
        else:
            record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
        with pytest.raises(StrataError, match="A server may be running"):
            command()
    assert "No server" not in capsys.readouterr().out


def test_status_exits_with_3_if_none_is_running(home):
    with pytest.raises(typer.Exit) as raised:
        servers.status()
    assert raised.value.exit_code == 3 and not home.exists()


def test_a_server_of_an_earlier_release_is_found_and_must_be_restarted(home, capsys):
    facts = {"url": SERVER.url, "model": "mine", "context": 2048, "parallel": 1, "sees_pictures": False}
    (home / "servers").mkdir(parents=True)
    (home / "servers/77.json").write_text(json.dumps({"format": 1, "pid": 77, **facts, "api_key": None, "log": None}))
    with FileLock(home / "servers/77.lock"):
        servers.status()
        (old,) = running_servers()
        for use in (lambda: the_server(None), lambda: remote.load_model(old, "mine"), lambda: find_log(None)):
            with pytest.raises(StrataError, match="must be restarted"):
                use()
    assert "mine at http://127.0.0.1:9 (process 77" in capsys.readouterr().out


def test_a_suspended_server_is_named_as_such_and_saves_as_it_stops(home, capsys):
    with stand_in() as process:
        suspend(process.pid)
        servers.status()
        assert "state: suspended" in capsys.readouterr().out
        with pytest.raises(StrataError, match="suspended"):
            remote.load_model(running_servers()[0], "mine")
        servers.stop()
        assert process.stdout.read() == b"saved\n"


def test_a_reply_ends_with_the_reason_if_its_server_is_suspended_meanwhile(home, monkeypatch):
    monkeypatch.setattr(remote, "_SUSPENDED_SECONDS", 0.05)
    model = ScriptedModel("Hello there")
    model.engine.pause_after = 5
    with stand_in() as process, scripted_server(model) as client:
        server = replace(SERVER, pid=process.pid, url=str(client.base_url), model="scripted")
        with remote._RemoteReply(server, Turn(messages=[Message("user", ["Hi"])]), Reporter()) as reply:
            suspend(process.pid)
            *_, finish = reply
    assert finish.reason is FinishReason.FAILED and "suspended" in repr(finish)


@pytest.mark.parametrize("fact", ["host=127.0.0.1", "code=older", "version=0.2.0"])
def test_without_signals_a_server_of_any_code_is_asked_to_stop_by_a_file(home, monkeypatch, fact):
    monkeypatch.setattr(registry, "_STOPS_BY_FILE", True)
    monkeypatch.setattr(psutil.Process, "terminate", psutil.Process.kill)  # as on Windows
    with stand_in("by-file", fact) as process:
        servers.stop()
        assert process.stdout.read() == b"saved\n" and contents(home) == {}


def test_a_request_to_stop_needs_the_key_in_the_owners_record(home, monkeypatch):
    monkeypatch.setattr(registry, "_STOPS_BY_FILE", True)
    monkeypatch.setattr(registry, "GRACE_SECONDS", 0.5)
    with stand_in("by-file") as process:
        with pytest.raises(StrataError, match="did not stop"):
            stop_server(replace(the_server(None), stop_key="a guess"))
        assert process.stdout.read() == b""


def test_stop_says_so_if_a_server_is_too_old_to_be_asked(home, monkeypatch):
    monkeypatch.setattr(registry, "_STOPS_BY_FILE", True)
    with stand_in("version="), pytest.raises(StrataError, match="too old to be asked to stop, so it was killed"):
        servers.stop()


def test_a_server_updates_its_record_while_commands_read_it(home):
    with registered(SERVER) as update, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [update(replace(SERVER, context=context)) for context in range(20)])
        while not writing.done():
            assert len(running_servers()) == 1
        writing.result()
        assert running_servers()[0].context == 19


def test_stop_says_so_if_it_had_to_kill(home, monkeypatch):
    monkeypatch.setattr(registry, "GRACE_SECONDS", 0)
    with stand_in("deaf") as process:
        with pytest.raises(StrataError, match="it was killed"):
            servers.stop()
        assert process.wait() != 0 and process.stdout.read() == b""


@pytest.mark.slow
def test_after_ctrl_z_chat_says_so_and_stop_saves_the_conversation(home, tiny):
    with serving(tiny, "--disk-cache-gib", 1) as server:
        server.ok("/v1/completions", prompt="a long prompt " * 40, max_tokens=2)
        suspend(server.record.pid)
        try:
            assert "suspended" in fails("chat", tiny, "-p", "Hi")
        finally:
            succeeds("stop")
        assert is_gone(server.record.pid) and list(home.glob("prefix-cache*/**/*.kv"))
