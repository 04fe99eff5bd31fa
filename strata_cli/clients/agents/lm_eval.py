"""lm-evaluation-harness."""

import shlex

from strata_cli.clients.agents.settings import TIMEOUT_SECONDS
from strata_cli.clients.registry import RunningServer


def lm_eval_command(server: RunningServer) -> str:
    arguments = {
        "model": server.model,
        "base_url": f"{server.url}/v1/completions",
        "tokenizer_backend": "remote",
        "max_length": server.context,
        "num_concurrent": server.parallel,
        "timeout": TIMEOUT_SECONDS,
        **({"auth_token": server.api_key} if server.api_key else {}),
    }
    listing = ",".join(f"{name}={value}" for name, value in arguments.items())
    key = f"OPENAI_API_KEY={shlex.quote(server.api_key)} " if server.api_key else ""
    return f"{key}lm_eval --model local-completions --model_args {shlex.quote(listing)} --tasks"
