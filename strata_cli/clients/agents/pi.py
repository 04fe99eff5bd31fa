"""pi. An extension adds the provider, so the user's own settings and extensions stay as they are."""

import json
from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.files import write_atomically
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.settings import LAUNCH_KEY_VARIABLE, api_key, modalities, reply_room
from strata_cli.clients.registry import RunningServer


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": False,  # pi then sends no effort, and the model thinks as it does by default
        "input": modalities(server),
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": server.context,
        "maxTokens": reply_room(server),
    }
    provider = {
        "name": "Strata",
        "baseUrl": f"{server.url}/v1",
        "apiKey": f"${LAUNCH_KEY_VARIABLE}",  # pi would run a literal key that starts with "!"
        "api": "openai-completions",
        "models": [model],
    }
    extension, name = folder / "strata.js", f"strata/{server.model}"
    write_atomically(extension, f'export default (pi) => pi.registerProvider("strata", {json.dumps(provider)});\n')
    return Invocation(
        ["--extension", str(extension), "--model", name, "--models", name, *arguments],
        {LAUNCH_KEY_VARIABLE: api_key(server), "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"},
    )


PI = Agent(
    title="pi",
    program="pi",
    install="npm install -g @earendil-works/pi-coding-agent",
    least_context=32_768,
    invocation=_invocation,
    refused=("--provider", "--model", "--models", "--api-key"),
)
