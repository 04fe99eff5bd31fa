"""`strata launch`, with a stand-in for each agent that reports how it was started."""

import json
import os
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from strata_cli.base.addresses import urls_from_elsewhere
from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.clients.agents.catalogue import AGENTS, CONNECTIONS
from strata_cli.clients.registry import RunningServer, registered, running_servers, stop_server
from strata_cli.commands import agent_server
from strata_cli.commands.connect import Client
from strata_cli.commands.launch import AgentName
from tests.support.program import AWKWARD_WORDS, fails, serving, start, strata, write_program

SERVER = RunningServer(
    pid=os.getpid(),
    url="http://127.0.0.1:9",
    model="mine",
    context=65_536,
    parallel=4,
    sees_pictures=False,
    api_key="s3cret",
    log="",
    saves_conversations=False,
)
STAND_IN = """
import json, os, sys, time
files = {word: open(word).read() for word in sys.argv[1:] if os.path.isfile(word)}
print(json.dumps({"arguments": sys.argv[1:], "variables": dict(os.environ), "files": files}), flush=True)
if "wait" in sys.argv:
    time.sleep(60)
sys.exit(7)
"""


@pytest.fixture
def agents(tmp_path, home, monkeypatch):
    folder = tmp_path / "bin"
    for agent in AGENTS.values():
        write_program(folder / agent.program, STAND_IN)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    monkeypatch.delenv("NO_PROXY", raising=False)


def test_the_commands_offer_every_client():
    assert list(AgentName) == list(AGENTS) and list(Client) == list(CONNECTIONS)


@pytest.mark.parametrize(
    ("running", "engine", "key", "reason"),
    [
        ({"api_key": None}, {}, "s3cret", "has no API key"),
        ({}, {}, "another", "has another API key"),
        ({"saves_conversations": True}, {"disk_cache_gib": 0}, None, "saves conversations"),
        ({"version": "0.0.1"}, {}, None, "must be restarted"),
    ],
)
def test_does_not_settle_for_a_server_without_what_was_asked_for(home, running, engine, key, reason):
    asked = None, EngineOptions(**engine), ServerOptions(api_key=key)
    with registered(replace(SERVER, **running)):
        with pytest.raises(StrataError, match=reason):
            agent_server._reusable(*asked)
        with registered(fit := replace(SERVER, url="http://127.0.0.1:10", api_key=key)):
            assert agent_server._reusable(*asked) == fit


@pytest.mark.parametrize(
    ("given", "trained", "fitting", "asked", "reason"),
    [
        (None, 262_144, 65_536, [65_536], ""),
        (None, 262_144, 32_768, [65_536, None], "It would fit with --kv int8"),
        (None, 8192, 65_536, [8192], "can take no more"),
        (16_384, 262_144, 65_536, [16_384], "--max-context"),
    ],
)
def test_asks_for_the_context_that_an_agent_needs_and_says_why_not(given, trained, fitting, asked, reason):
    seen = []

    def load(context):
        seen.append(context)
        if context and context > fitting:
            raise StrataError("It would fit with --kv int8.")
        return replace(SERVER, context=context or fitting)

    spec = SimpleNamespace(options=EngineOptions(max_context=given), longest_context=trained)
    server, why = agent_server._with_most_context(spec, load)
    assert seen == asked and reason in why
    assert ("needs a context of 65,536" in AGENTS["claude-code"].shortfall(server)) == bool(reason)


def test_only_the_default_port_gives_way_when_it_is_taken(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ServerOptions(port=taken.getsockname()[1])
        with pytest.raises(StrataError, match="Choose another --port"):
            agent_server._with_free_port(options)
        monkeypatch.setattr(ServerOptions, "port", options.port)
        assert agent_server._with_free_port(options).port == 0


def test_the_agents_arguments_stay_text_and_no_program_of_the_project_is_taken_for_it(agents, tmp_path):
    write_program(tmp_path / "project" / "claude", "raise SystemExit(9)")
    with registered(SERVER):
        result = strata("launch", "claude-code", "--", *AWKWARD_WORDS, cwd=tmp_path / "project")
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout)["arguments"][2:] == AWKWARD_WORDS


@pytest.mark.slow
def test_a_missing_agent_gets_its_install_command_before_anything_is_fetched(home, tmp_path):
    assert "npm install -g @openai/codex" in fails("launch", "codex", env={"PATH": str(tmp_path)})
    assert not home.exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signals between processes")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_the_agent_gets_its_arguments_and_signals_and_leaves_no_key_behind(agents, name, request):
    how = signal.Signals[name]
    before = signal.signal(how, signal.SIG_DFL)  # under nohup, the agent would inherit an ignored SIGHUP
    request.addfinalizer(lambda: signal.signal(how, before))
    with registered(SERVER):
        process = start("launch", "claude-code", "--", "wait", "--port", "--", env={"no_proxy": "intranet"})
        report = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        process.send_signal(how)
        process.communicate()
    assert process.returncode == 128 + how and report["arguments"][2:] == ["wait", "--port", "--"]
    assert report["variables"]["NO_PROXY"] == "intranet,127.0.0.1"
    ((path, text),) = report["files"].items()
    assert "s3cret" in text and not Path(path).parent.exists()


@pytest.mark.slow
def test_starts_a_server_then_reuses_it_with_a_larger_context(agents, tiny):
    def launch(*arguments):
        result = strata("launch", "claude-code", *arguments)
        assert result.returncode == 7, result.stderr
        (server,) = running_servers()
        variables = json.loads(result.stdout)["variables"]
        assert variables["ANTHROPIC_BASE_URL"] == server.url
        assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(server.context)
        assert "Claude Code needs a context of 65,536" in result.stderr
        assert "s3cret" not in str([json.loads(result.stdout)["arguments"], psutil.Process(server.pid).cmdline()])
        return server

    try:
        first, second = launch(tiny, "--port", 0, "--max-context", 512, "--api-key", "s3cret"), launch()
        assert first.api_key == "s3cret"
        assert first.pid == second.pid and first.context == 512 < second.context
    finally:
        for server in running_servers():
            stop_server(server)


def test_a_server_on_all_addresses_names_those_that_other_machines_can_use(monkeypatch):
    addresses = {"lo": ["127.0.0.1", "::1"], "wifi": ["192.168.1.5", "fe80::1%wifi", "fd00::5"], "wire": ["10.0.0.2"]}
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET6 if ":" in a else socket.AF_INET, address=a) for a in listed]
        for name, listed in addresses.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "wire") for n in addresses})
    assert urls_from_elsewhere("0.0.0.0", 80) == {"http://192.168.1.5:80": "wifi"}
    assert urls_from_elsewhere("::", 80) == {"http://[fd00::5]:80": "wifi"}
    assert urls_from_elsewhere("127.0.0.1", 80) == {}


@pytest.mark.slow
def test_a_background_server_is_open_to_other_machines_only_if_that_is_said_outright(home, tiny):
    assert "--no-api-key" in fails("serve", tiny, "--background", "--port", 0, "--host", "0.0.0.0")
    with serving(tiny, "--host", "0.0.0.0", "--no-api-key") as server:
        assert (server.record.host, server.record.api_key) == ("0.0.0.0", None)
        said = strata("connect", "zed").stderr
        assert all(url in said for url in urls_from_elsewhere("0.0.0.0", server.record.port))
