"""Editors and chat apps, which Strata can't start: it only prints their settings."""

import json
import sys

from strata_cli.clients.agents.settings import TIMEOUT_SECONDS, ClientSettings, key_reference, reply_room
from strata_cli.clients.registry import RunningServer


def zed(server: RunningServer) -> ClientSettings:
    """Zed reads the key of a provider named Strata from STRATA_API_KEY, and takes none in its settings."""
    capabilities = {
        "tools": True,
        "images": server.sees_pictures,
        "parallel_tool_calls": True,
        "prompt_cache_key": False,
    }
    model = {
        "name": server.model,
        "max_tokens": server.context,
        "max_output_tokens": reply_room(server),
        "capabilities": capabilities,
    }
    provider = {"api_url": f"{server.url}/v1", "available_models": [model]}
    uses = ("default_model", "inline_assistant_model", "commit_message_model", "thread_summary_model")
    settings = {
        "language_models": {"openai_compatible": {"Strata": provider}},
        "agent": {use: {"provider": "Strata", "model": server.model} for use in uses},
    }
    key = "" if server.api_key else " When Zed asks for a key, type any word."
    return ClientSettings(f"Add this to Zed's settings.json.{key}", json.dumps(settings, indent=2))


def continue_(server: RunningServer) -> ClientSettings:
    capabilities = ["tool_use", "image_input"] if server.sees_pictures else ["tool_use"]
    model = {
        "name": f"{server.model} (Strata)",
        "provider": "openai",
        "model": server.model,
        "apiBase": f"{server.url}/v1",
        "apiKey": key_reference(server, "${{ secrets.%s }}"),
        "roles": ["chat", "edit", "apply"],
        "capabilities": capabilities,
        "defaultCompletionOptions": {"contextLength": server.context, "maxTokens": reply_room(server)},
        "requestOptions": {"timeout": TIMEOUT_SECONDS},
    }
    fields = "\n    ".join(f"{name}: {json.dumps(value)}" for name, value in model.items())
    secrets = " Continue reads variables from ~/.continue/.env." if server.api_key else ""
    return ClientSettings(f"Add this to ~/.continue/config.yaml.{secrets}", f"models:\n  - {fields}")


def open_webui(server: RunningServer) -> ClientSettings:
    is_windows = sys.platform == "win32"
    variables = {
        "OPENAI_API_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": key_reference(server, "$env:%s" if is_windows else '"$%s"'),
        "AIOHTTP_CLIENT_TIMEOUT": TIMEOUT_SECONDS,
    }
    pattern, where = ('$env:{}="{}";', " in PowerShell") if is_windows else ("{}={}", "")
    settings = " ".join(pattern.format(name, value) for name, value in variables.items())
    return ClientSettings(
        f"Run this{where}. If Open WebUI has run before, add the address in its admin settings, under Connections.",
        f"{settings} open-webui serve --host 127.0.0.1 --port 3000",
    )
