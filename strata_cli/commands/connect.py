from enum import StrEnum
from typing import Annotated

import typer

from strata_cli.commands.flags import PortOption
from strata_cli.commands.serve import show_addresses


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    LM_EVAL = "lm-eval"
    ZED = "zed"
    CONTINUE = "continue"
    OPEN_WEBUI = "open-webui"


def connect(client: Annotated[Client, typer.Argument(case_sensitive=False)], port: PortOption = None) -> None:
    """Print the settings that point a client at the running server."""
    from strata_cli.clients.agents.agent import WANTED_CONTEXT
    from strata_cli.clients.agents.catalogue import AGENTS, CONNECTIONS
    from strata_cli.clients.agents.settings import KEY_VARIABLE
    from strata_cli.clients.registry import the_server
    from strata_cli.commands.terminal import TerminalReporter

    server, reporter = the_server(port), TerminalReporter()
    instruction, settings = CONNECTIONS[client](server)
    reporter.note(instruction)
    print(settings)
    if server.api_key and client is not Client.LM_EVAL:
        reporter.notice(f"The server's key is not in these settings. Give it to the client in {KEY_VARIABLE}.")
    show_addresses(server.host, server.port, reporter)
    if client in AGENTS and (shortfall := AGENTS[client].shortfall(server)):
        reporter.notice(f"{shortfall}\nServe with --max-context {WANTED_CONTEXT}.")
