from typing import Annotated

import typer

from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.commands.flags import ModelArgument, with_options


def warn_if_exposed(server: ServerOptions, reporter: Reporter) -> None:
    from strata_cli.base.addresses import is_loopback

    if not is_loopback(server.host):
        risk = (
            "Traffic, the key included, is not encrypted."
            if server.api_key
            else "Anyone who can reach it can use it, since it has no key."
        )
        reporter.notice(f"Warning: listening on {server.host}, beyond this machine. {risk}")


def show_addresses(host: str, port: int, reporter: Reporter) -> None:
    from strata_cli.base.addresses import urls_from_elsewhere

    for url, interface in urls_from_elsewhere(host, port).items():
        reporter.notice(f"From another machine or a container, the address is {url} (on {interface}).")


@with_options
def serve(
    model: ModelArgument = None,
    background: Annotated[bool, typer.Option("--background", help="Return once ready, and keep serving.")] = False,
    *,
    server: ServerOptions,
    engine: EngineOptions,
) -> None:
    """Serve a model, and any pack that a request names, on the APIs of OpenAI, Anthropic, llama-server and Ollama."""
    from strata_cli.base.code_digest import running_code
    from strata_cli.chat.chat_model import find_model
    from strata_cli.clients.background import start_in_background
    from strata_cli.commands.loading import start_model
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.packs.reference import existing_path
    from strata_cli.server import run
    from strata_cli.server.packs import PackSource

    running_code()  # notes it now, since Strata may be updated during a long download
    reporter = TerminalReporter()
    warn_if_exposed(server, reporter)
    with run.claim_port(server) as listener:
        spec = find_model(model, engine, reporter)
        file = path if model and (path := existing_path(model)) and path.is_file() else None
        packs = PackSource(spec, engine, server, start_model, file)
        if name := packs.file_name:
            reporter.notice(f"The file of the pack {name} is gone, so here {spec.name} answers to that name too.")
        if not background:
            show_addresses(listener.getsockname()[0], listener.getsockname()[1], reporter)
            saves = engine.disk_cache_gib != 0 or spec.options.disk_cache_gib != 0
            run.serve(packs, listener, server, TerminalReporter(bars_only=True), saves_conversations=saves)
            return
    running = start_in_background(file or spec.folder, engine, server, reporter)
    print(f"Serving {running.model} at {running.url}")
    show_addresses(running.host, running.port, reporter)
    reporter.note(f"Log: {running.log}\n`strata logs -f` follows it, and `strata stop` stops the server.")
