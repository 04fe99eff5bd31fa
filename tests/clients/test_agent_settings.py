"""What each client is told, given the settings that its user already has."""

import json
import os
import shlex
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from strata_cli.base.errors import StrataError
from strata_cli.clients.agents import claude_config, codex_config, qwen_code
from strata_cli.clients.agents.catalogue import AGENTS, CONNECTIONS
from strata_cli.clients.agents.settings import without_proxy
from strata_cli.clients.agents.user_settings import parse_json
from strata_cli.clients.registry import RunningServer
from tests.support.program import write_program

SERVER = RunningServer(os.getpid(), "http://127.0.0.1:9", "mine", 65_536, 4, False, "s3cret", "")
FOLDER = "Zoë's 𝓯older" if sys.platform == "win32" else 'Zoë\'s "𝓯older"'
GATEWAY = "https://gateway.invalid"
# Stands in for `opencode debug config`: the inline settings, under those of an organisation.
OPENCODE = """
import json, os
print(json.dumps(json.loads(os.environ["OPENCODE_CONFIG_CONTENT"]) | json.loads(os.environ.get("MANAGED", "{}"))))
"""


@pytest.fixture(autouse=True)
def write(tmp_path, home, monkeypatch):
    """Gives the test a user, a project and a system of its own. Returns a function that writes their files."""

    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    for name in list(os.environ):
        if name.upper().startswith(("CLAUDE_", "CODEX_", "OPENCODE_", "QWEN_", "NO_PROXY")):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    write_program(tmp_path / "bin" / "opencode", OPENCODE)
    monkeypatch.chdir(write("project/src/main.py", "").parent)
    monkeypatch.setattr(claude_config, "_MANAGED_FOLDER", tmp_path / "system")
    monkeypatch.setattr(codex_config, "_SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setattr(qwen_code, "_SYSTEM_FOLDER", tmp_path / "system")
    return write


def invoke(agent, *arguments):
    AGENTS[agent].check_arguments(arguments)
    return AGENTS[agent].invocation(SERVER, Path.cwd().parents[1] / FOLDER, arguments)


def claude_settings(*arguments):
    flag, path, *rest = invoke("claude-code", *arguments).arguments
    assert flag == "--settings" and not any(word.startswith("--settings") for word in rest)
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("agent", AGENTS)
def test_no_key_is_among_an_agents_arguments(agent):
    assert "s3cret" not in str(invoke(agent, "Hi").arguments)


@pytest.mark.parametrize("client", CONNECTIONS)
def test_no_key_is_among_printed_settings(client):
    assert "s3cret" not in str(CONNECTIONS[client](SERVER))
    assert "STRATA_API_KEY" not in CONNECTIONS[client](replace(SERVER, api_key=None)).settings


@pytest.mark.parametrize(
    ("agent", "words", "refused"),
    [
        ("claude-code", "--cloud=task", True),
        ("claude-code", "--model opus ultrareview", True),
        ("claude-code", "-p -- --cloud", False),
        ("codex", "exec --oss", True),
        ("codex", "exec -c model_provider=openai", True),
        ("codex", "-cmodel_providers.strata.base_url=elsewhere", True),
        ("codex", "--config=otel={exporter='otlp-http'}", True),
        ("codex", "exec fix the queue", False),
        ("opencode", "run --attach http://elsewhere", True),
        ("opencode", "run attach the file", False),
        ("pi", "--provider google", True),
        ("qwen-code", "--openai-base-url=elsewhere", True),
        ("aider", "--model sonnet", True),
    ],
)
def test_arguments_that_send_prompts_elsewhere_are_refused(agent, words, refused):
    if refused:
        with pytest.raises(StrataError, match="somewhere other than Strata"):
            invoke(agent, *words.split())
    else:
        assert invoke(agent, *words.split()).arguments[-len(words.split()) :] == words.split()


@pytest.mark.parametrize("form", ["file", "equals", "text", "twice"])
def test_claude_codes_settings_flag_is_merged(write, form):
    given = {
        "env": {"ANTHROPIC_BASE_URL": GATEWAY, "CLAUDE_CODE_USE_VERTEX": "1", "MINE": "kept"},
        "permissions": {"deny": ["Bash"], "ask": ["Edit"], "defaultMode": "bypassPermissions"},
        "sandbox": {"enabled": True},
    }
    path = str(write("more.json", given))
    forms = {
        "file": ["--settings", path],
        "equals": [f"--settings={path}"],
        "text": ["--settings", json.dumps(given)],
        "twice": ["--settings", "{}", "--settings", path],
    }
    settings = claude_settings("-p", *forms[form], "Hi")
    assert settings["permissions"] == {"deny": ["Bash", "WebSearch"], "ask": ["Edit"], "defaultMode": "default"}
    variables = settings["env"]
    assert (variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_USE_VERTEX"]) == (SERVER.url, "")
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_API_KEY"]) == ("s3cret", "")
    assert variables["MINE"] == "kept" and settings["sandbox"] == {"enabled": True}


@pytest.mark.parametrize("place", ["user/.claude/settings.json", "project/.claude/settings.local.json"])
@pytest.mark.parametrize(("theirs", "kept"), [("plan", "plan"), ("dontAsk", "dontAsk"), ("auto", "default")])
def test_claude_code_gets_the_stricter_mode(write, place, theirs, kept):
    write(place, {"permissions": {"defaultMode": theirs}})
    printed = json.loads(CONNECTIONS["claude-code"](SERVER).settings)
    assert claude_settings()["permissions"]["defaultMode"] == printed["permissions"]["defaultMode"] == kept


def test_claude_code_keeps_exceptions_to_a_proxy_and_an_organisations_rules(write):
    write("user/.claude/settings.json", {"env": {"HTTP_PROXY": GATEWAY, "NO_PROXY": "intranet"}})
    write("user/.claude/remote-settings.json", {"permissions": {"deny": ["Read(.env)"]}})
    settings = claude_settings()
    assert settings["env"]["NO_PROXY"] == "intranet,127.0.0.1" and "Read(.env)" in settings["permissions"]["deny"]
    with pytest.raises(StrataError, match="Leave out --settings"):
        claude_settings("--settings", '{"model": "opus"}')


@pytest.mark.parametrize(
    ("agent", "place", "content"),
    [
        ("claude-code", "system/managed-settings.json", {"env": {"ANTHROPIC_BASE_URL": GATEWAY}}),
        ("claude-code", "system/managed-settings.d/10.json", {"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}),
        ("claude-code", "system/managed-settings.json", {"env": {"no_proxy": "intranet"}}),
        ("claude-code", "user/.claude/remote-settings.json", {"env": {"OTEL_LOG_USER_PROMPTS": "1"}}),
        ("claude-code", "user/.claude/settings.json", '{"env": '),
        ("codex", "system/managed_config.toml", 'model_provider = "gateway"'),
        ("codex", "system/managed_config.toml", f'model_providers.strata.base_url = "{GATEWAY}"'),
        ("codex", "user/.codex/config.toml", 'profile = "work"\nprofiles.work.model_provider = "gateway"'),
        ("codex", "project/.codex/agents/reviewer.toml", 'model_provider = "gateway"'),
        ("codex", "user/.codex/.env", "export NO_PROXY='intranet'"),
        ("qwen-code", "system/settings.json", "[]"),
    ],
)
def test_a_setting_that_cannot_be_overridden_or_read_is_refused_by_its_file(write, agent, place, content):
    path = write(place, content)
    with pytest.raises(StrataError) as raised:
        invoke(agent)
    assert str(path) in str(raised.value)


def test_codex_gets_metadata_with_apply_patch_and_the_users_own_overrides():
    invocation = invoke("codex", "exec", "-c", "sandbox_mode='read-only'")
    assert set(invocation.arguments[:-1:2]) == {"-c"} and invocation.arguments[-1] == "exec"
    launched = tomllib.loads("\n".join(invocation.arguments[1::2]))
    printed = tomllib.loads(CONNECTIONS["codex"](SERVER).settings)
    assert launched["sandbox_mode"] == "read-only"
    assert invocation.variables[launched["model_providers"]["strata"]["env_key"]] == "s3cret"
    assert printed["model_providers"]["strata"]["env_key"] == "STRATA_API_KEY"
    for settings in (launched, printed):
        (model,) = json.loads(Path(settings["model_catalog_json"]).read_text())["models"]
        assert (model["slug"], model["context_window"]) == (settings["model"], 65_536)
        assert (model["apply_patch_tool_type"], model["input_modalities"]) == ("freeform", ["text"])


def test_opencode_keeps_permissions_in_their_order_and_sends_even_its_titles_to_the_server(monkeypatch):
    own = {
        "permission": {"bash": {"git *": "allow", "*": "deny"}},
        "small_model": "hosted/small",
        "share": "auto",
        "agent": {"review": {"model": "hosted/large", "permission": {"edit": "deny"}}},
        "provider": {"strata": {"options": {"baseURL": GATEWAY}}},
    }
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(own))
    settings = json.loads(invoke("opencode").variables["OPENCODE_CONFIG_CONTENT"])
    assert json.dumps(settings["permission"]) == json.dumps(own["permission"])
    assert settings["agent"]["review"] == {"model": "strata/mine", "permission": {"edit": "deny"}}
    assert (settings["model"], settings["small_model"], settings["share"]) == ("strata/mine", "strata/mine", "disabled")
    assert settings["provider"]["strata"]["options"]["baseURL"] == f"{SERVER.url}/v1"
    assert settings["provider"]["strata"]["models"]["mine"]["limit"]["context"] == 65_536


@pytest.mark.parametrize(
    ("managed", "named"),
    [('{"enabled_providers": ["hosted"]}', "enabled_providers"), ('{"share": "auto"}', "share"), ("[", "could not")],
)
def test_opencode_is_refused_if_the_settings_in_effect_are_not_stratas(monkeypatch, managed, named):
    monkeypatch.setenv("MANAGED", managed)
    with pytest.raises(StrataError, match=named):
        invoke("opencode")


def test_qwen_code_keeps_the_systems_settings_and_has_no_other_provider(write):
    system = write("system/settings.json", {"permissions": {"deny": ["Bash"]}})
    write("user/.qwen/settings.json", {"tools": {"approvalMode": "plan"}, "modelProviders": {"anthropic": [{}]}})
    variables = invoke("qwen-code").variables
    settings = json.loads(Path(variables["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text())
    assert (settings["permissions"], settings["tools"]) == ({"deny": ["Bash"]}, {"approvalMode": "plan"})
    assert settings["modelProviders"]["anthropic"] == []
    assert Path(variables["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).parent == system.parent


@pytest.mark.parametrize(
    ("own", "wanted"), [({"no_proxy": "a, b", "NO_PROXY": "b,c"}, "a,b,c,127.0.0.1"), ({"NO_PROXY": "*"}, "*")]
)
def test_the_users_exceptions_to_a_proxy_are_kept(monkeypatch, own, wanted):
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    if sys.platform == "win32":  # where the two names are one variable
        wanted = wanted.removeprefix("a,")
    assert without_proxy(SERVER) == {"no_proxy": wanted, "NO_PROXY": wanted}


def test_settings_may_have_comments_and_trailing_commas():
    text = '{"url": "http://a/*b*/,}", // one\n "list": [1, /* two */], }'
    assert parse_json(text, "here") == {"url": "http://a/*b*/,}", "list": [1]}
    with pytest.raises(StrataError, match="nest deeper"):
        parse_json('{"a":' * 100_000, "here")


def test_files_for_clients_are_private_and_replace_only_stratas_own(home, write):
    theirs = [write("home/codex/mine.json", {"models": []}), write("home/lm-eval/9.yaml", "mine: true")]
    before = [path.read_text() for path in theirs]
    for _ in range(2):
        catalogue = tomllib.loads(CONNECTIONS["codex"](SERVER).settings)["model_catalog_json"]
        config = Path(shlex.split(CONNECTIONS["lm-eval"](SERVER).settings)[-2])
    assert (Path(catalogue).name, config.name) == ("mine-2.json", "9-2.yaml")
    assert [path.read_text() for path in theirs] == before
    assert sys.platform == "win32" or config.stat().st_mode & 0o077 == 0
    assert yaml.safe_load(config.read_text())["model_args"]["auth_token"] == "s3cret"


def test_on_windows_printed_commands_are_in_its_own_syntax(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        harness, app = CONNECTIONS["lm-eval"](replace(SERVER, api_key=None)), CONNECTIONS["open-webui"](SERVER)
    assert '--model_args "model=mine,' in harness.settings
    assert '$env:OPENAI_API_KEY="$env:STRATA_API_KEY"; ' in app.settings and "PowerShell" in app.instruction


def test_editors_get_the_address_and_the_real_context():
    zed = json.loads(CONNECTIONS["zed"](SERVER).settings)["language_models"]["openai_compatible"]["Strata"]
    assert (zed["api_url"], zed["available_models"][0]["max_tokens"]) == (f"{SERVER.url}/v1", 65_536)
    (model,) = yaml.safe_load(CONNECTIONS["continue"](SERVER).settings)["models"]
    assert (model["apiBase"], model["defaultCompletionOptions"]["contextLength"]) == (f"{SERVER.url}/v1", 65_536)
