"""Gets a server with the context that a coding agent needs."""

from collections.abc import Callable
from dataclasses import replace

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.settings import resolve
from strata_cli.chat.chat_model import find_model
from strata_cli.clients.agents.agent import WANTED_CONTEXT, Agent
from strata_cli.clients.background import start_in_background
from strata_cli.clients.registry import RunningServer, running_servers, why_unusable
from strata_cli.clients.remote import load_model
from strata_cli.commands.serve import warn_if_exposed
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.planning.spec import ModelSpec
from strata_cli.server.run import claim_port


def server_for_agent(
    agent: Agent, model: str | None, engine: EngineOptions, options: ServerOptions, reporter: TerminalReporter
) -> tuple[RunningServer, str]:
    """Also returns why the context is no larger."""
    running = _reusable(model, engine, options)
    if running and replace(engine, max_context=None) != replace(resolve(EngineOptions, {}), max_context=None):
        reporter.notice(f"The server at {running.url} keeps its own flags. To use yours, run `strata stop` first.")
    suffices = running and not running.starting and running.context >= max(agent.least_context, engine.max_context or 0)
    if running and suffices and model is None:
        return running, ""
    spec = find_model(model or (running.model if running else None), engine, reporter)
    if running and suffices and spec.name == running.model:
        return running, ""
    if running:
        return _with_most_context(spec, lambda context: load_model(running, spec.name, context, reporter))
    warn_if_exposed(options, reporter)
    options = _with_free_port(options)
    return _with_most_context(
        spec, lambda context: start_in_background(spec.folder, replace(engine, max_context=context), options, reporter)
    )


def _why_unfit(server: RunningServer, engine: EngineOptions, options: ServerOptions) -> str:
    """Empty if the server can be used, and has each protection that was asked for."""
    if reason := why_unusable(server):
        return reason
    if options.api_key and server.api_key != options.api_key:
        lack = "has another API key than the one given" if server.api_key else "has no API key, and you gave one"
    elif engine.disk_cache_gib == 0 and server.saves_conversations:
        lack = "saves conversations to disk, and --disk-cache-gib is 0"
    else:
        return ""
    return f"The server at {server.url} {lack}.\nRun `strata stop` first, or start another server with --port."


def _reusable(model: str | None, engine: EngineOptions, options: ServerOptions) -> RunningServer | None:
    """The server on the port that was asked for; or if none was, any, and above all one that has the model."""
    servers = [server for server in running_servers(starting=True) if options.port in (ServerOptions.port, server.port)]
    fit = [server for server in servers if not _why_unfit(server, engine, options)]
    if servers and not fit:  # it holds the memory, so a second server is not started unasked
        raise StrataError(_why_unfit(servers[0], engine, options))
    return min(fit, key=lambda server: (server.model != model, server.port != options.port), default=None)


def _with_free_port(options: ServerOptions) -> ServerOptions:
    """A developer's own project often has the default port, and the agent is told the address anyway."""
    try:
        with claim_port(options):
            return options
    except StrataError:
        if options.port != ServerOptions.port:
            raise
        return replace(options, port=0)


def _with_most_context(spec: ModelSpec, load: Callable[[int | None], RunningServer]) -> tuple[RunningServer, str]:
    if spec.options.max_context:
        return load(spec.options.max_context), "Raise --max-context, or leave it out."
    longest = spec.longest_context
    try:
        return load(min(WANTED_CONTEXT, longest)), "The model can take no more. Choose one with a longer context."
    except StrataError as error:
        return load(None), f"A context of {min(WANTED_CONTEXT, longest):,} could not be had: {error}"
