from enum import StrEnum
from typing import Annotated

import typer

from strata_cli.commands.flags import PortOption


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    LM_EVAL = "lm-eval"


def connect(client: Annotated[Client, typer.Argument(case_sensitive=False)], port: PortOption = None) -> None:
    """Print the settings that point a client at the running server."""
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.server.client_settings import AGENT_CONTEXT, CLIENTS
    from strata_cli.server.registry import the_server

    server, reporter = the_server(port), TerminalReporter()
    instruction, write = CLIENTS[client]
    reporter.note(instruction)
    print(write(server))
    if client is not Client.LM_EVAL and server.context < AGENT_CONTEXT:
        reporter.notice(
            f"The context is {server.context:,} tokens, and an agent's own instructions can take 20,000. "
            f"Serve with --max-context {AGENT_CONTEXT} or more."
        )
