"""Settings for clients. None of them asks the server for its context size, so each is told."""

import json
import shlex
from pathlib import Path
from typing import Any

from strata_cli.base.files import write_atomically
from strata_cli.server.registry import RunningServer

_TIMEOUT_SECONDS = 3600  # a long prompt on a CPU takes far longer than clients expect
_TIMEOUT_MS = _TIMEOUT_SECONDS * 1000

# A model in Codex's catalogue brings its own instructions. Only OpenAI's models have been trained on the patch format.
_CODEX_INSTRUCTIONS = """\
You are a coding agent, working for the user in a terminal on their computer.

- Carry the task through to the end with your tools. Read the code before you change it, and don't guess at it.
- Search with `rg`. Read long files in parts, since your context is small.
- Follow the project's conventions and its AGENTS.md files. Change only what the task needs.
- Never undo changes that you did not make. Don't commit, or run a destructive command, unless asked to.
- Run the tests that bear on your change. End with a short account of what you did and what you could not check.

Edit files with the `apply_patch` tool. Its input is a patch like this, with relative paths:

*** Begin Patch
*** Add File: notes.txt
+each line of a new file starts with a plus
*** Update File: src/app.py
@@ def total(prices):
     # unchanged lines start with a space; give about three on each side
-    return 0
+    return sum(prices)
*** Delete File: old.txt
*** End Patch
"""


def api_key(server: RunningServer) -> str:
    return server.api_key or "none"  # clients refuse to start without one


def _reply_room(server: RunningServer) -> int:
    return min(32_000, server.context // 4)


def _modalities(server: RunningServer) -> list[str]:
    return ["text", "image"] if server.sees_pictures else ["text"]


def claude_code_settings(server: RunningServer) -> dict[str, Any]:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": api_key(server),
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": _reply_room(server),
        "API_TIMEOUT_MS": _TIMEOUT_MS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _TIMEOUT_MS,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        # The user's own key must not come here, nor the requests go to the user's usual cloud.
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")},
    }
    # Its auto mode would leave the judging of commands to the local model. WebSearch runs on Anthropic's servers.
    permissions = {"defaultMode": "default", "deny": ["WebSearch"]}
    return {"env": {name: str(value) for name, value in variables.items()}, "permissions": permissions}


def _codex_model(server: RunningServer) -> dict[str, Any]:
    """Without this, Codex warns of an unknown model and withholds apply_patch."""
    return {
        "slug": server.model,
        "display_name": server.model,
        "description": "Served by Strata",
        "base_instructions": _CODEX_INSTRUCTIONS,
        "context_window": server.context,
        "input_modalities": _modalities(server),
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, server.context // 8)},  # of one tool's output
        "supported_reasoning_levels": [
            {"effort": effort, "description": f"{amount} thinking, if the model thinks"}
            for effort, amount in {"none": "No", "low": "Little", "medium": "Some", "high": "Much"}.items()
        ],
        "supports_reasoning_summaries": True,
        "supports_parallel_tool_calls": True,
        "support_verbosity": False,
        "experimental_supported_tools": [],
        "supported_in_api": True,
        "visibility": "list",
        "priority": 0,
    }


def codex_settings(server: RunningServer, catalogue: Path) -> dict[str, Any]:
    """By dotted key. Writes the model's metadata to `catalogue`, since Codex takes that only as a file."""
    write_atomically(catalogue, json.dumps({"models": [_codex_model(server)]}, indent=2))
    return {
        "model": server.model,
        "model_provider": "strata",
        "model_catalog_json": str(catalogue),
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - _reply_room(server),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{server.url}/v1",
        "model_providers.strata.wire_api": "responses",
        "model_providers.strata.stream_idle_timeout_ms": _TIMEOUT_MS,
    }


def toml_lines(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def opencode_settings(server: RunningServer) -> dict[str, Any]:
    model = {
        "name": server.model,
        "tool_call": True,
        "limit": {"context": server.context, "output": _reply_room(server)},
        "modalities": {"input": _modalities(server), "output": ["text"]},
    }
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), _TIMEOUT_MS)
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


def lm_eval_command(server: RunningServer) -> str:
    arguments = {
        "model": server.model,
        "base_url": f"{server.url}/v1/completions",
        "tokenizer_backend": "remote",
        "max_length": server.context,
        "num_concurrent": server.parallel,
        "timeout": _TIMEOUT_SECONDS,
        **({"auth_token": server.api_key} if server.api_key else {}),
    }
    listing = ",".join(f"{name}={value}" for name, value in arguments.items())
    key = f"OPENAI_API_KEY={shlex.quote(server.api_key)} " if server.api_key else ""
    return f"{key}lm_eval --model local-completions --model_args {shlex.quote(listing)} --tasks"
