"""lm-evaluation-harness."""

import json

from strata_cli.base.programs import as_typed
from strata_cli.clients.agents.settings import TIMEOUT_SECONDS, ClientSettings, keep_file
from strata_cli.clients.registry import RunningServer

_INSTRUCTION = "Run this, with the names of your tasks at the end:"
_HEADING = "# Written by `strata connect lm-eval`. It holds the server's key.\n"


def connection(server: RunningServer) -> ClientSettings:
    arguments = {
        "model": server.model,
        "base_url": f"{server.url}/v1/completions",
        "tokenizer_backend": "remote",
        "max_length": server.context,
        "num_concurrent": server.parallel,
        "timeout": TIMEOUT_SECONDS,
    }
    if not server.api_key:
        listing = as_typed(",".join(f"{name}={value}" for name, value in arguments.items()))
        return ClientSettings(_INSTRUCTION, f"lm_eval --model local-completions --model_args {listing} --tasks")
    # Its tokenizer reads the key from no variable, and every user of the machine can see a command's arguments.
    config = {"model_args": arguments | {"auth_token": server.api_key, "header": server.headers}}
    text = _HEADING + json.dumps(config, indent=2)  # JSON is also YAML
    path = keep_file("lm-eval", f"{server.port}.yaml", text, lambda start: start.startswith(_HEADING.encode()))
    return ClientSettings(_INSTRUCTION, f"lm_eval --model local-completions --config {as_typed(str(path))} --tasks")
