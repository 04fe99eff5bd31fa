"""OpenCode."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.settings import TIMEOUT_MS, api_key, modalities, reply_room
from strata_cli.clients.registry import RunningServer


def opencode_settings(server: RunningServer) -> dict[str, Any]:
    model = {
        "name": server.model,
        "tool_call": True,
        "limit": {"context": server.context, "output": reply_room(server)},
        "modalities": {"input": modalities(server), "output": ["text"]},
    }
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), TIMEOUT_MS)
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Strata",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": api_key(server), **timeouts},
        "models": {server.model: model},
    }
    return {
        "model": f"strata/{server.model}",
        "small_model": f"strata/{server.model}",  # which writes titles, and could otherwise be a hosted one
        "enabled_providers": ["strata"],
        "provider": {"strata": provider},
        "autoupdate": False,
    }


def _invocation(server: RunningServer, _: Path, arguments: Sequence[str]) -> Invocation:
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(opencode_settings(server)),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }
    return list(arguments), variables


OPENCODE = Agent("OpenCode", "opencode", "opencode-ai", 32_768, _invocation)
