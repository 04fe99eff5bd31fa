"""Codex."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata_cli.base.files import write_atomically
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.settings import TIMEOUT_MS, api_key, modalities, reply_room
from strata_cli.clients.registry import RunningServer

_CODEX_KEY_VARIABLE = "STRATA_CODEX_KEY"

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


def _codex_model(server: RunningServer) -> dict[str, Any]:
    """Without this, Codex warns of an unknown model and withholds apply_patch."""
    return {
        "slug": server.model,
        "display_name": server.model,
        "description": "Served by Strata",
        "base_instructions": _CODEX_INSTRUCTIONS,
        "context_window": server.context,
        "input_modalities": modalities(server),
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
        "model_auto_compact_token_limit": server.context - reply_room(server),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{server.url}/v1",
        "model_providers.strata.wire_api": "responses",
        "model_providers.strata.stream_idle_timeout_ms": TIMEOUT_MS,
    }


def toml_lines(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    settings = codex_settings(server, folder / "models.json") | {
        "model_providers.strata.env_key": _CODEX_KEY_VARIABLE,  # other users could read a key on the command line
        "features.daemon_auto_start": False,  # its shared daemon can't take these settings, and it would say so
    }
    flags = [word for line in toml_lines(settings) for word in ("-c", line)]
    return [*flags, *arguments], {_CODEX_KEY_VARIABLE: api_key(server)}


CODEX = Agent("Codex", "codex", "@openai/codex", 32_768, _invocation)
