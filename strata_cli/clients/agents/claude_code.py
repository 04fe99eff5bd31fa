"""Claude Code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata_cli.base.files import write_atomically
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.settings import TIMEOUT_MS, api_key, reply_room
from strata_cli.clients.registry import RunningServer


def claude_code_settings(server: RunningServer) -> dict[str, Any]:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": api_key(server),
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": reply_room(server),
        "API_TIMEOUT_MS": TIMEOUT_MS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": TIMEOUT_MS,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        # The user's own key must not come here, nor the requests go to the user's usual cloud.
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")},
    }
    # Its auto mode would leave the judging of commands to the local model. WebSearch runs on Anthropic's servers.
    permissions = {"defaultMode": "default", "deny": ["WebSearch"]}
    return {"env": {name: str(value) for name, value in variables.items()}, "permissions": permissions}


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    # The file outranks the user's own settings, which outrank the variables. Those hold if ARGS name another file.
    settings, path = claude_code_settings(server), folder / "settings.json"
    write_atomically(path, json.dumps(settings))
    return ["--settings", str(path), *arguments], settings["env"]


CLAUDE_CODE = Agent("Claude Code", "claude", "@anthropic-ai/claude-code", 65_536, _invocation)
