"""OpenCode. OPENCODE_CONFIG_CONTENT outranks the user's files, but not an organisation's settings."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.clients.agents.agent import Agent, Invocation, environment_with
from strata_cli.clients.agents.settings import (
    TIMEOUT_MS,
    ClientSettings,
    api_key,
    key_reference,
    modalities,
    reply_room,
    without_proxy,
)
from strata_cli.clients.agents.user_settings import merged, overruled, parse_json, table
from strata_cli.clients.registry import RunningServer

_CONTENT = "OPENCODE_CONFIG_CONTENT"
_CONFIG_COMMAND = "`opencode debug config`"
_CONFIG_SECONDS = 120
_VARIABLES = {
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_AUTO_SHARE": "",
    "OTEL_EXPORTER_OTLP_ENDPOINT": "",
}


def _settings(server: RunningServer, key: str) -> Json:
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
        "options": {"baseURL": f"{server.url}/v1", "apiKey": key, **timeouts},
        "models": {server.model: model},
    }
    return {
        "model": f"strata/{server.model}",
        "small_model": f"strata/{server.model}",  # which writes titles, and could otherwise be a hosted one
        "enabled_providers": ["strata"],
        "provider": {"strata": provider},
        "autoupdate": False,
        "share": "disabled",  # which uploads the whole session
        "experimental": {"openTelemetry": False},
    }


def connection(server: RunningServer) -> ClientSettings:
    settings = _settings(server, key_reference(server, "{env:%s}"))
    return ClientSettings(
        "Add this to opencode.json in your project, or save it as that:", json.dumps(settings, indent=2)
    )


def _effective_settings(server: RunningServer, settings: Json) -> Json:
    """Asks OpenCode, since they come from many files, from plugins and from an organisation's servers."""
    command = OPENCODE.command(["debug", "config"])
    environment = environment_with(
        _VARIABLES | without_proxy(server) | command.variables | {_CONTENT: json.dumps(settings)}
    )
    with tempfile.TemporaryFile() as output:  # it cuts a long output short if that goes to a pipe
        try:
            done = subprocess.run(
                command.words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                timeout=_CONFIG_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise StrataError(f"{_CONFIG_COMMAND} did not end in {_CONFIG_SECONDS} s.\nRun it to see why.") from None
        output.seek(0)
        text = output.read().decode(errors="replace")
    if not text.strip():
        said = done.stderr.decode(errors="replace").strip()[-400:] or "nothing"
        raise StrataError(f"OpenCode could not read its settings. It said: {said}\nCheck them with {_CONFIG_COMMAND}.")
    return parse_json(text, f"the output of {_CONFIG_COMMAND}")


def _routing(settings: Json) -> dict[str, object]:
    """The settings that decide where prompts go."""
    return {
        "enabled_providers": settings.get("enabled_providers"),
        "share": settings.get("share"),
        "provider.strata.npm": table(settings, "provider", "strata").get("npm"),
        "provider.strata.options.baseURL": table(settings, "provider", "strata", "options").get("baseURL"),
        "experimental.openTelemetry": table(settings, "experimental").get("openTelemetry"),
    }


def _with_own_models(effective: Json) -> Iterator[tuple[str, str]]:
    """The agents and commands that name a model, each as its section and its name."""
    for section in ("agent", "mode", "command"):
        yield from ((section, name) for name in table(effective, section) if "model" in table(effective, section, name))


def _invocation(server: RunningServer, _: Path, arguments: Sequence[str]) -> Invocation:
    settings = merged(parse_json(os.environ.get(_CONTENT, ""), _CONTENT), _settings(server, api_key(server)))
    effective, wanted = _effective_settings(server, settings), _routing(settings)
    for name, value in _routing(effective).items():
        if value is not None and value != wanted[name]:
            raise overruled("OpenCode", "A managed setting or a plugin", name)
    for section, name in _with_own_models(effective):  # with their provider off, they would fail
        change = {"model": settings["model"]}
        if section == "command":  # a command is invalid without one
            change["template"] = table(effective, section, name).get("template", "")
        settings = merged(settings, {section: {name: change}})
    return Invocation(list(arguments), _VARIABLES | {_CONTENT: json.dumps(settings)})


OPENCODE: Agent = Agent(
    title="OpenCode",
    program="opencode",
    install="npm install -g opencode-ai",
    least_context=32_768,
    invocation=_invocation,
    refused=("attach", "--attach", "--share", "github"),
)
