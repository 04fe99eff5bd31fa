"""`strata launch`, with a stand-in for each agent that reports how it was started."""

import json
import os
import signal
import socket
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.clients.agents.catalogue import AGENTS
from strata_cli.clients.registry import RunningServer, registered, running_servers, stop_server
from strata_cli.commands import agent_server
from strata_cli.commands.connect import Client, _settings
from tests.support.program import fails, start, strata

SERVER = RunningServer(
    pid=os.getpid(),
    url="http://127.0.0.1:9",
    model="mine",
    context=65_536,
    parallel=4,
    sees_pictures=False,
    api_key="s3cret",
    log=None,
)
STAND_IN = """
import json, os, sys, time
files = {word: open(word).read() for word in sys.argv[1:] if os.path.isfile(word)}
print(json.dumps({"arguments": sys.argv[1:], "variables": dict(os.environ), "files": files}), flush=True)
time.sleep(60 * ("wait" in sys.argv))
sys.exit(7)
"""


@pytest.fixture
def agents(tmp_path, home, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for agent in AGENTS.values():
        (folder / agent.program).write_text(f"#!{sys.executable}{STAND_IN}")
        (folder / agent.program).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_claude_code_keeps_its_prompts_and_never_sends_the_users_own_key(tmp_path):
    arguments, variables = AGENTS["claude-code"].invocation(SERVER, tmp_path, ["-p", "Hi"])
    settings = json.loads(Path(arguments[1]).read_text())
    assert arguments[::2] == ["--settings", "-p"] and settings["env"] == variables
    assert settings["permissions"]["defaultMode"] == "default" and "allow" not in settings["permissions"]
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_API_KEY"]) == ("s3cret", "")
    assert (variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (SERVER.url, "65536")
    assert json.loads(_settings(Client.CLAUDE_CODE, SERVER)[1]) == settings


def test_codex_gets_metadata_with_apply_patch_and_no_key_on_its_command_line(tmp_path, home):
    arguments, variables = AGENTS["codex"].invocation(SERVER, tmp_path / 'Zoë\'s "𝓯older"', ["exec"])
    assert set(arguments[:-1:2]) == {"-c"} and arguments[-1] == "exec" and "s3cret" not in str(arguments)
    launched, printed = tomllib.loads("\n".join(arguments[1::2])), tomllib.loads(_settings(Client.CODEX, SERVER)[1])
    assert variables[launched["model_providers"]["strata"]["env_key"]] == "s3cret"
    assert printed["model_providers"]["strata"]["http_headers"] == {"Authorization": "Bearer s3cret"}
    for settings in (launched, printed):
        (model,) = json.loads(Path(settings["model_catalog_json"]).read_text())["models"]
        assert (model["slug"], model["context_window"]) == (settings["model"], 65_536)
        assert (model["apply_patch_tool_type"], model["input_modalities"]) == ("freeform", ["text"])


def test_opencode_sends_even_its_titles_to_the_server(tmp_path):
    settings = json.loads(AGENTS["opencode"].invocation(SERVER, tmp_path, [])[1]["OPENCODE_CONFIG_CONTENT"])
    assert settings["model"] == settings["small_model"] == "strata/mine"
    assert settings["provider"]["strata"]["models"]["mine"]["limit"]["context"] == 65_536
    assert json.loads(_settings(Client.OPENCODE, SERVER)[1]) == settings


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


@pytest.mark.slow
def test_a_missing_agent_gets_its_install_command_before_anything_is_fetched(home, tmp_path):
    assert "npm install -g @openai/codex" in fails("launch", "codex", env={"PATH": str(tmp_path)})
    assert not home.exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_the_agent_gets_its_arguments_and_signals_and_leaves_no_key_behind(agents, how, request):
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
        return server

    try:
        first, second = launch(tiny, "--port", 0, "--max-context", 512), launch()
        assert first.pid == second.pid and first.context == 512 < second.context
    finally:
        for server in running_servers():
            stop_server(server)
