import sys
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.commands.flags import ModelArgument, with_options

_AGENT_ARGUMENTS = "agent_arguments"


class AgentName(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    OPENCODE = "opencode"
    PI = "pi"
    QWEN_CODE = "qwen-code"
    AIDER = "aider"


class LaunchCommand(TyperCommand):
    """Sets aside what follows `--`, whose first word would otherwise be taken for a MODEL that was left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_AGENT_ARGUMENTS] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


@with_options
def launch(
    context: typer.Context,
    name: Annotated[AgentName, typer.Argument(metavar="|".join(AgentName), case_sensitive=False)],
    model: ModelArgument = None,
    *,
    server: ServerOptions,
    engine: EngineOptions,
) -> None:
    """Run a coding agent on a model, starting a server if none is running. ARGS go to the agent."""
    from strata_cli.clients.agents.catalogue import AGENTS
    from strata_cli.commands.agent_server import server_for_agent
    from strata_cli.commands.terminal import TerminalReporter

    agent, arguments, reporter = AGENTS[name], context.meta[_AGENT_ARGUMENTS], TerminalReporter()
    agent.command(arguments)  # both before the wait for a model
    agent.check_arguments(arguments)
    running, why_short = server_for_agent(agent, model, engine, server, reporter)
    reporter.note(f"{running.model} is served at {running.url}, until `strata stop`.")
    with agent.prepared(running, arguments) as run_agent:
        if shortfall := agent.shortfall(running):
            reporter.notice(f"{shortfall}\n{why_short}")
            # The agent's own screen would hide the warning.
            can_ask = sys.stdin and sys.stdin.isatty()
            if can_ask and not engine.max_context and not reporter.confirm("Start it anyway?"):
                raise typer.Exit(1)
        raise typer.Exit(run_agent())
