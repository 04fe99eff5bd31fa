"""Qwen Code. Its system settings outrank all others, so it is given a copy of them with Strata's merged in."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.files import write_atomically
from strata_cli.base.json_values import Json
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.settings import LAUNCH_KEY_VARIABLE, TIMEOUT_MS, api_key, reply_room
from strata_cli.clients.agents.user_settings import merged, read_json, strictest, table
from strata_cli.clients.registry import RunningServer

_SYSTEM_FOLDER = Path(
    {"darwin": "/Library/Application Support/QwenCode", "win32": "C:/ProgramData/qwen-code"}.get(
        sys.platform, "/etc/qwen-code"
    )
)
_SYSTEM_VARIABLE, _DEFAULTS_VARIABLE = "QWEN_CODE_SYSTEM_SETTINGS_PATH", "QWEN_CODE_SYSTEM_DEFAULTS_PATH"
_SIDE_MODELS = ("fastModel", "advisorModel", "visionModel", "compactionModel", "imageModel", "voiceModel")
# Strictest first. Its own default, auto, would leave the judging of commands to the local model.
_MODES = ("plan", "default")


def _settings(server: RunningServer, theirs: list[Json]) -> Json:
    generation = {
        "timeout": TIMEOUT_MS,
        "streamIdleTimeoutMs": TIMEOUT_MS,
        "contextWindowSize": server.context,
        "modalities": {"image": server.sees_pictures},
    }
    address = f"{server.url}/v1"
    model = {"id": server.model, "baseUrl": address, "envKey": LAUNCH_KEY_VARIABLE, "generationConfig": generation}
    providers: Json = {name: [] for settings in theirs for name in table(settings, "modelProviders")}
    modes = (table(settings, "tools").get("approvalMode") for settings in theirs)
    return {
        "modelProviders": providers | {"openai": [model]},
        "model": {"name": server.model, "baseUrl": address},
        **dict.fromkeys((*_SIDE_MODELS, "modelFallbacks"), ""),
        "agents": {"builtin": {"exploreModel": "inherit"}},
        "security": {"auth": {"selectedType": "openai", "baseUrl": address, "apiKey": ""}},
        "tools": {"approvalMode": strictest(modes, _MODES)},
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
    }


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    system_path = Path(os.environ.get(_SYSTEM_VARIABLE) or _SYSTEM_FOLDER / "settings.json")
    defaults_path = Path(os.environ.get(_DEFAULTS_VARIABLE) or system_path.with_name("system-defaults.json"))
    home = Path(os.environ.get("QWEN_HOME") or "~/.qwen").expanduser()
    system = read_json(system_path)
    theirs = [system, *map(read_json, (defaults_path, home / "settings.json", Path(".qwen/settings.json")))]
    write_atomically(path := folder / "settings.json", json.dumps(merged(system, _settings(server, theirs))))
    variables = {
        _SYSTEM_VARIABLE: str(path),
        _DEFAULTS_VARIABLE: str(defaults_path),  # which it would otherwise look for beside the copy
        LAUNCH_KEY_VARIABLE: api_key(server),
        "OPENAI_BASE_URL": f"{server.url}/v1",  # for a subagent whose model has no provider
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(reply_room(server)),
        "QWEN_TELEMETRY_ENABLED": "false",
        "QWEN_USAGE_STATISTICS_ENABLED": "false",
    }
    return Invocation(["--auth-type", "openai", "--model", server.model, *arguments], variables)


QWEN_CODE = Agent(
    title="Qwen Code",
    program="qwen",
    install="npm install -g @qwen-code/qwen-code",
    least_context=65_536,
    invocation=_invocation,
    refused=(
        *("--auth-type", "--model", "-m", "--fallback-model", "--openai-base-url", "--openai-api-key"),
        *("--telemetry", "--bare", "channel"),  # --bare reads no settings
    ),
)
