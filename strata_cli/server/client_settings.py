"""Settings for clients. None of them asks the server for its context size, so each is told."""

import json
import shlex
from collections.abc import Callable

from strata_cli.server.registry import RunningServer

AGENT_CONTEXT = 32_768
_TIMEOUT_SECONDS = 3600  # a long prompt on a CPU takes far longer than clients expect


def _key(server: RunningServer) -> str:
    return server.api_key or "none"  # clients refuse to start without one


def _reply_room(server: RunningServer) -> int:
    return min(32_000, server.context // 4)


def _claude_code(server: RunningServer) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": _key(server),
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": server.model for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": _reply_room(server),
        "API_TIMEOUT_MS": _TIMEOUT_SECONDS * 1000,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _TIMEOUT_SECONDS * 1000,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
    }
    return json.dumps({"env": {name: str(value) for name, value in variables.items()}}, indent=2)


def _codex(server: RunningServer) -> str:
    lines = [
        f"model = {json.dumps(server.model)}",
        'model_provider = "strata"',
        f"model_context_window = {server.context}",
        f"model_auto_compact_token_limit = {server.context - _reply_room(server)}",
        "",
        "[model_providers.strata]",
        'name = "Strata"',
        f'base_url = "{server.url}/v1"',
        'wire_api = "responses"',
        f"stream_idle_timeout_ms = {_TIMEOUT_SECONDS * 1000}",
    ]
    if server.api_key:
        lines.append(
            f"http_headers = {{ Authorization = {json.dumps(server.headers['Authorization'], ensure_ascii=False)} }}"
        )
    return "\n".join(lines)


def _opencode(server: RunningServer) -> str:
    model = {
        "name": server.model,
        "tool_call": True,
        "limit": {"context": server.context, "output": _reply_room(server)},
        "modalities": {"input": ["text", "image"] if server.sees_pictures else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Strata",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": _key(server), "timeout": _TIMEOUT_SECONDS * 1000},
        "models": {server.model: model},
    }
    return json.dumps({"model": f"strata/{server.model}", "provider": {"strata": provider}}, indent=2)


def _lm_eval(server: RunningServer) -> str:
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


CLIENTS: dict[str, tuple[str, Callable[[RunningServer], str]]] = {
    "claude-code": ("Save this as strata.json, and run `claude --settings strata.json`:", _claude_code),
    "codex": ("Put this at the top of ~/.codex/config.toml:", _codex),
    "opencode": ("Save this as opencode.json in your project:", _opencode),
    "lm-eval": ("Run this, with the names of your tasks at the end:", _lm_eval),
}
