"""aider. Its flags outrank its config files and its .env files, which replace the variables that it is started with."""

import json
from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.files import write_atomically
from strata_cli.clients.agents.agent import Agent, Invocation
from strata_cli.clients.agents.arguments import split_at_text
from strata_cli.clients.agents.settings import TIMEOUT_SECONDS, api_key, reply_room, without_proxy
from strata_cli.clients.registry import RunningServer

_MODEL_FLAGS = ("--model", "--weak-model", "--editor-model")


def _invocation(server: RunningServer, folder: Path, arguments: Sequence[str]) -> Invocation:
    name, address = f"openai/{server.model}", f"{server.url}/v1"
    # aider adds the parameters of this entry to every model's requests, over any that the model has itself.
    parameters = {"api_base": address, "base_url": address, "api_key": api_key(server), "timeout": TIMEOUT_SECONDS}
    entries = [{"name": "aider/extra_params", "extra_params": parameters}]
    facts = {
        "max_input_tokens": server.context - reply_room(server),
        "max_output_tokens": reply_room(server),
        "supports_vision": server.sees_pictures,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    write_atomically(settings := folder / "settings.yml", json.dumps(entries))  # JSON is also YAML
    write_atomically(metadata := folder / "metadata.json", json.dumps({name: facts}))
    ours = [
        *(f"{flag}={name}" for flag in _MODEL_FLAGS),
        f"--model-settings-file={settings}",
        f"--model-metadata-file={metadata}",
        *(f"--set-env={variable}={hosts}" for variable, hosts in without_proxy(server).items()),
        *("--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings"),
    ]
    flags, text = split_at_text(arguments)
    # Ours go last, where they win: aider also takes a flag by the first letters of its name.
    return Invocation([*flags, *ours, *text], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"})


AIDER = Agent(
    title="aider",
    program="aider",
    install="pipx install aider-chat",
    least_context=16_384,
    invocation=_invocation,
    refused=(*_MODEL_FLAGS, "--model-settings-file", "--model-metadata-file", "--openai-api-base"),
)
