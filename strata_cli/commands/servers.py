from typing import Annotated

import typer

from strata_cli.commands.flags import PortOption


def status() -> None:
    """Show the servers that are running, and what each is doing. Exits with 3 if there are none."""
    from strata_cli.base.errors import StrataError
    from strata_cli.base.text import printable
    from strata_cli.clients.registry import running_servers
    from strata_cli.clients.remote import describe_state, fetch_status

    servers = running_servers(starting=True)
    for server in servers:
        context = "" if server.starting else f", context {server.context:,} tokens"
        print(printable(f"{server.model} at {server.url} (process {server.pid}{context})"), flush=True)
        try:
            now = fetch_status(server, brief=True)
            lines = [f"state: {describe_state(now)}", *(task["text"] for task in now["tasks"])]
        except StrataError:
            lines = ["state: not answering"]
        for line in lines + [f"log: {server.log}"] * bool(server.log):
            print(printable(f"  {line}"))
    if not servers:
        print("No server is running.")
        raise typer.Exit(3)


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the server stops.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=0, help="How many of the last lines.")] = 100,
    port: PortOption = None,
) -> None:
    """Print the running server's log, or else the last one's."""
    from strata_cli.base.text import printable
    from strata_cli.clients.logs import find_log, read_log
    from strata_cli.commands.terminal import TerminalReporter

    path, is_live = find_log(port)
    if not is_live:
        TerminalReporter().note(f"No server is running. This is the last one's log, {path}.")
    for line in read_log(path, lines, follow=follow):
        print(printable(line), flush=follow)


def stop(port: PortOption = None) -> None:
    """Stop the running server."""
    from strata_cli.clients.registry import running_servers, stop_server, the_server
    from strata_cli.commands.terminal import TerminalReporter

    if not running_servers(starting=True):
        print("No server is running.")
        return
    server = the_server(port, starting=True)
    with TerminalReporter(bars_only=True).task("Saving conversations and stopping"):
        stop_server(server)
    print(f"Stopped {server.model} at {server.url}.")
