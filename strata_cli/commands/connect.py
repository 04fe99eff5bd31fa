import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from strata_cli.commands.flags import PortOption

if TYPE_CHECKING:
    from strata_cli.clients.registry import RunningServer


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    LM_EVAL = "lm-eval"


def connect(client: Annotated[Client, typer.Argument(case_sensitive=False)], port: PortOption = None) -> None:
    """Print the settings that point a client at the running server."""
    from strata_cli.clients.agents.agent import WANTED_CONTEXT
    from strata_cli.clients.agents.catalogue import AGENTS
    from strata_cli.clients.registry import the_server
    from strata_cli.commands.terminal import TerminalReporter

    server, reporter = the_server(port), TerminalReporter()
    instruction, settings = _settings(client, server)
    reporter.note(instruction)
    print(settings)
    if client in AGENTS and (shortfall := AGENTS[client].shortfall(server)):
        reporter.notice(f"{shortfall}\nServe with --max-context {WANTED_CONTEXT}.")


def _settings(client: Client, server: "RunningServer") -> tuple[str, str]:
    """Where the settings go, and the settings."""
    from strata_cli.base.folders import data_folder
    from strata_cli.clients.agents import claude_code, codex, lm_eval, opencode

    match client:
        case Client.CLAUDE_CODE:
            text = json.dumps(claude_code.claude_code_settings(server), indent=2)
            return "Save this as strata.json, and run `claude --settings strata.json`:", text
        case Client.CODEX:
            settings = codex.codex_settings(server, data_folder() / "codex" / f"{server.model}.json")
            settings |= {f"model_providers.strata.http_headers.{name}": text for name, text in server.headers.items()}
            return "Put this at the top of ~/.codex/config.toml:", "\n".join(codex.toml_lines(settings))
        case Client.OPENCODE:
            text = json.dumps(opencode.opencode_settings(server), indent=2)
            return "Save this as opencode.json in your project:", text
        case Client.LM_EVAL:
            return "Run this, with the names of your tasks at the end:", lm_eval.lm_eval_command(server)
