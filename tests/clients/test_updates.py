"""A server that was started before an update is noticed, though the version number is the same."""

import json
import os
import shutil

import pytest
from typer.testing import CliRunner

import strata_cli
from strata_cli.base.code_digest import CodeDigest, code_on_disk, running_code
from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.clients import named_servers, records
from strata_cli.clients.address import named_server
from strata_cli.clients.logs import find_log, new_log
from strata_cli.clients.registry import RunningServer, registered, the_server
from strata_cli.commands import servers
from strata_cli.commands.main import app
from strata_cli.server import host as host_module
from strata_cli.server.host import SwapPolicy
from tests.support.program import eventually
from tests.support.scripted import ScriptedLoader, ScriptedModel, hosting, scripted_server

UPDATED = CodeDigest("new source", "new kernels")


def test_the_digest_follows_the_code_and_not_its_place_dates_or_line_ends(tmp_path, monkeypatch):
    (source := tmp_path / "source" / "llama").mkdir(parents=True)
    (built := tmp_path / "built" / "llama").mkdir(parents=True)
    (source / "a.py").write_bytes(b"one = 1\n")
    (built / "strata_kernels.dll").write_bytes(b"old")
    monkeypatch.setattr(strata_cli, "__path__", [str(source.parent), str(built.parent)])
    before = code_on_disk()
    source = shutil.copytree(source, tmp_path / "moved" / "llama")
    strata_cli.__path__[0] = str(source.parent)
    (source / "a.py").write_bytes(b"one = 1\r\n")
    (source / "a.pyc").write_bytes(b"compiled")
    assert code_on_disk() == before
    (built / "strata_kernels.dll").write_bytes(b"new")
    assert code_on_disk().source == before.source and code_on_disk().kernels != before.kernels
    (source / "a.py").write_bytes(b"one = 2\r\n")
    assert code_on_disk().source != before.source


@pytest.mark.parametrize("has_digest", [True, False])
def test_it_is_listed_and_its_log_is_read_but_it_is_not_used(home, monkeypatch, capsys, has_digest):
    log = new_log()
    with registered(RunningServer(os.getpid(), "http://127.0.0.1:9", "mine", 2048, 1, False, None, str(log))):
        assert the_server(None).model == "mine"
        if has_digest:
            monkeypatch.setattr(records, "running_code", lambda: UPDATED)
        else:
            (record,) = home.glob("servers/*.json")
            record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "code"}))
        with pytest.raises(StrataError, match=r"after an update.\nIt must be restarted"):
            the_server(None)
        servers.status()
        assert "state: must be restarted" in capsys.readouterr().out and find_log(None) == (log, True)


def test_a_chat_by_address_says_so(monkeypatch):
    reporter, notices = Reporter(), []
    reporter.notice = notices.append
    with scripted_server(ScriptedModel("Hi")) as client:
        server = named_server(str(client.base_url), None)
        named_servers.with_packs(server, reporter)
        assert not notices
        monkeypatch.setattr(named_servers, "running_code", lambda: UPDATED)
        named_servers.with_packs(server, reporter)
    assert "runs other code" in notices[0]


def test_the_server_says_so_when_it_next_loads_a_model(monkeypatch, caplog):
    monkeypatch.setattr(host_module, "code_on_disk", lambda: UPDATED)
    loader = ScriptedLoader(ScriptedModel("One", name="first"), ScriptedModel("Two", name="second"))
    with hosting(loader, SwapPolicy(0, 0, (0, 0))) as (host, client):
        eventually(lambda: host.loads)
        assert client.post("/v1/completions", json={"model": "second", "prompt": "Hi"}).status_code == 200
    assert "updated since this server started" in caplog.text


def test_an_update_during_a_servers_download_is_not_taken_for_its_code(home, monkeypatch, request):
    def download(*_):
        monkeypatch.setattr("strata_cli.base.code_digest.code_on_disk", lambda: UPDATED)
        raise StrataError("The download ends here.")

    monkeypatch.setattr("strata_cli.chat.chat_model.find_model", download)
    running_code.cache_clear()
    request.addfinalizer(running_code.cache_clear)
    assert "ends here" in str(CliRunner().invoke(app, ["serve", "--port", "0"]).exception)
    assert running_code() != UPDATED
