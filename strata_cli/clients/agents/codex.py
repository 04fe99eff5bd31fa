"""Codex. Its `-c` flags outrank the user's config, profiles and projects. See codex_config.py for what they don't."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.files import write_atomically
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.arguments import take_flag
from strata_cli.clients.agents.codex_config import ROUTING_KEYS, refuse_what_outranks_flags
from strata_cli.clients.agents.settings import (
    KEY_VARIABLE,
    LAUNCH_KEY_VARIABLE,
    TIMEOUT_MS,
    ClientSettings,
    api_key,
    keep_file,
    modalities,
    reply_room,
)
from strata_cli.clients.registry import RunningServer

_CATALOGUE_START = re.compile(rb'\{\s*"models": \[\s*\{\s*"slug": [^{}]*"description": "Served by Strata"')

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


def _catalogue(server: RunningServer) -> str:
    """Codex takes a model's metadata only as a file."""
    return json.dumps({"models": [_codex_model(server)]}, indent=2)


def _settings(server: RunningServer, catalogue: Path) -> dict[str, Any]:
    """By dotted key."""
    return {
        "model": server.model,
        "model_provider": "strata",
        "model_catalog_json": str(catalogue),
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - reply_room(server),
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "approvals_reviewer": "user",  # automatic review would leave the judging of commands to the local model
        "otel.exporter": "none",  # its events hold prompts, commands and their output
        "otel.trace_exporter": "none",
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{server.url}/v1",
        "model_providers.strata.wire_api": "responses",
        "model_providers.strata.stream_idle_timeout_ms": TIMEOUT_MS,
    }


def _toml_lines(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def connection(server: RunningServer) -> ClientSettings:
    catalogue = keep_file(
        "codex", f"{server.model}.json", _catalogue(server), lambda start: bool(_CATALOGUE_START.match(start))
    )
    settings = _settings(server, catalogue)
    if server.api_key:
        settings["model_providers.strata.env_key"] = KEY_VARIABLE
    return ClientSettings(
        "Put this at the top of ~/.codex/config.toml, in place of any settings of the same names:",
        "\n".join(_toml_lines(settings)),
    )


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    # All go before the subcommand: in some versions, any that follow it take the place of those before it.
    overrides, arguments = take_flag(arguments, "--config", "-c")
    for override in overrides:
        if (key := re.split("[.=]", override)[0].strip(" \t\"'")) in (*ROUTING_KEYS, "profile", "profiles"):
            raise StrataError(
                f"With `-c {key}`, Codex might send prompts somewhere other than Strata.\n"
                "Leave it out, or run `codex` yourself."
            )
    refuse_what_outranks_flags(server, arguments, overrides)
    write_atomically(catalogue := folder / "models.json", _catalogue(server))
    settings = _settings(server, catalogue) | {
        "model_providers.strata.env_key": LAUNCH_KEY_VARIABLE,  # other users could read a key on the command line
        "features.daemon_auto_start": False,  # its shared daemon can't take these settings, and it would say so
    }
    flags = [word for line in (*_toml_lines(settings), *overrides) for word in ("-c", line)]
    return Invocation([*flags, *arguments], {LAUNCH_KEY_VARIABLE: api_key(server)})


CODEX = Agent(
    title="Codex",
    program="codex",
    install="npm install -g @openai/codex",
    least_context=32_768,
    invocation=_invocation,
    refused=("--oss", "--local-provider", "--remote", "--cloud", "cloud", "remote-control", "agents", "queue"),
)
