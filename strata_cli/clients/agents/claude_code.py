"""Claude Code. It reads only the last `--settings`, so the user's is merged into Strata's."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from strata_cli.base.files import write_atomically
from strata_cli.base.json_values import Json
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.arguments import take_flag
from strata_cli.clients.agents.claude_config import managed_settings, own_settings
from strata_cli.clients.agents.settings import (
    KEY_VARIABLE,
    NO_PROXY_VARIABLES,
    TIMEOUT_MS,
    ClientSettings,
    api_key,
    bypasses_proxy,
    reply_room,
    without_proxy,
)
from strata_cli.clients.agents.user_settings import merged, overruled, parse_json, read_json, strictest, strings, table
from strata_cli.clients.registry import RunningServer

_TITLE = "Claude Code"
_PROVIDERS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
# Each of these, if set, takes the requests elsewhere.
_ROUTING = (*(f"CLAUDE_CODE_USE_{provider}" for provider in _PROVIDERS), "ANTHROPIC_UNIX_SOCKET")
# And each of these copies a conversation's text to a collector of telemetry.
_COPYING = (
    *(f"OTEL_LOG_{what}" for what in ("USER_PROMPTS", "ASSISTANT_RESPONSES", "TOOL_DETAILS", "TOOL_CONTENT")),
    "OTEL_LOG_RAW_API_BODIES",
    "ENABLE_BETA_TRACING_DETAILED",
)
_CREDENTIALS = ("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN")
# Strictest first. The modes that are not here ask less, and auto leaves the judging of commands to the local model.
_MODES = ("plan", "dontAsk", "default")


def _variables(server: RunningServer, theirs: Iterable[Json]) -> dict[str, str]:
    exceptions = [str(table(settings, "env").get(name, "")) for settings in theirs for name in NO_PROXY_VARIABLES]
    return {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": api_key(server),
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(reply_room(server)),
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys((*_ROUTING, *_COPYING, *_CREDENTIALS, "CLAUDE_CODE_ENABLE_TELEMETRY"), ""),
        **without_proxy(server, *exceptions),
    }


def _leaking_variable(server: RunningServer, settings: Json, switches: Sequence[str]) -> str | None:
    for name, value in table(settings, "env").items():
        if name.upper() in switches and str(value).strip().lower() not in ("", "0", "false", "no", "off"):
            return name
        if name.upper() == "NO_PROXY" and not bypasses_proxy(server, str(value)):
            return name
    return None


def _refuse_managed_routing(server: RunningServer, managed: dict[str, Json]) -> None:
    for source, settings in managed.items():
        if table(settings, "env").get("ANTHROPIC_BASE_URL", server.url) != server.url:
            raise overruled(_TITLE, source, "ANTHROPIC_BASE_URL")
        if name := _leaking_variable(server, settings, (*_ROUTING, *_COPYING)):
            raise overruled(_TITLE, source, name)
        for key in ("policyHelper", "forceLoginGatewayUrl"):  # a program that writes the settings, and a gateway
            if settings.get(key):
                raise overruled(_TITLE, source, key)


def _settings(server: RunningServer, given: Json) -> Json:
    """`given` is what the user passed with --settings."""
    managed = managed_settings()
    _refuse_managed_routing(server, managed)
    theirs = [*own_settings().values(), given]
    modes = (table(settings, "permissions").get("defaultMode") for settings in (*theirs, *managed.values()))
    # Claude Code itself adds up the rules of its files. It fetches an organisation's only when it talks to Anthropic.
    carried = [table(settings, "permissions") for settings in (given, *managed.values())]
    deny, ask = ([rule for each in carried for rule in strings(each.get(kind))] for kind in ("deny", "ask"))
    permissions = {"defaultMode": strictest(modes, _MODES), "deny": [*deny, "WebSearch"], "ask": ask}
    ours = {"env": _variables(server, theirs), "permissions": permissions}
    return merged(given, ours | {"apiKeyHelper": "", "remoteControlAtStartup": False, "disableRemoteControl": True})


def connection(server: RunningServer) -> ClientSettings:
    settings = _settings(server, {})
    if server.api_key:
        helper = f"echo %{KEY_VARIABLE}%" if sys.platform == "win32" else f"printenv {KEY_VARIABLE}"
        settings = merged(settings, {"env": {"ANTHROPIC_AUTH_TOKEN": ""}, "apiKeyHelper": helper})
    instruction = "Save this as strata.json, and run `claude --settings strata.json`, with no other --settings:"
    return ClientSettings(instruction, json.dumps(settings, indent=2))


def _read_given(value: str) -> Json:
    if value.lstrip().startswith("{"):
        return parse_json(value, "--settings")
    return read_json(Path(value), required=True)


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    values, arguments = take_flag(arguments, "--settings")
    given = _read_given(values[-1]) if values else {}
    settings = _settings(server, given)
    # Claude Code ignores the whole file if one of the given values is invalid. Then the variables must hold alone.
    # This one makes it ignore the provider that other settings name, but not their proxy or telemetry.
    variables = _variables(server, [settings]) | {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}
    if given:
        for source, own in own_settings().items():
            if name := _leaking_variable(server, own, _COPYING):
                raise overruled(_TITLE, source, name, "Leave out --settings, or remove that setting.")
    write_atomically(path := folder / "settings.json", json.dumps(settings))
    return Invocation(["--settings", str(path), *arguments], variables)


CLAUDE_CODE = Agent(
    title=_TITLE,
    program="claude",
    install="npm install -g @anthropic-ai/claude-code",
    least_context=65_536,
    invocation=_invocation,
    refused=(
        *("--cloud", "--remote", "--environment", "--teleport", "ultrareview"),
        *("--remote-control", "--rc", "remote-control", "rc"),
        *("--bg", "--background", "--tmux", "--desktop", "agents", "attach", "respawn"),  # they outlive the settings
    ),
)
