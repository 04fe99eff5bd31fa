from typing import TYPE_CHECKING, Annotated, Any

import typer

from strata_cli.commands.flags import JsonOption, PortOption

if TYPE_CHECKING:
    from strata_cli.clients.registry import RunningServer


def _state(server: "RunningServer") -> tuple[str, list[str]]:
    """In a word or two, and then what it is doing, or what to do about it."""
    from strata_cli.base.errors import StrataError
    from strata_cli.clients.registry import is_other_version, is_suspended, why_unusable
    from strata_cli.clients.remote import describe_state, fetch_status

    if is_other_version(server):
        return "must be restarted", why_unusable(server).splitlines()
    if is_suspended(server):
        return "suspended", why_unusable(server).splitlines()
    try:
        now = fetch_status(server, brief=True)
    except StrataError:
        return "not answering", []
    return describe_state(now), [task["text"] for task in now["tasks"]]


def _record(server: "RunningServer") -> dict[str, Any]:
    state, details = _state(server)
    facts = {"model": server.model, "url": server.url, "pid": server.pid}
    context = None if server.starting else server.context
    return facts | {"context": context, "state": state, "details": details, "log": server.log}


def _print(server: "RunningServer") -> None:
    from strata_cli.base.text import printable

    context = "" if server.starting else f", context {server.context:,} tokens"
    print(printable(f"{server.model} at {server.url} (process {server.pid}{context})"), flush=True)
    state, details = _state(server)
    for line in (f"state: {state}", *details, *([f"log: {server.log}"] if server.log else [])):
        print(printable(f"  {line}"))


def status(as_json: JsonOption = False) -> None:
    """Show the servers that are running, and what each is doing. Exits with 3 if there are none."""
    from strata_cli.clients.registry import refuse_if_any_is_hidden, running_servers
    from strata_cli.commands.listing import print_json

    servers = running_servers(starting=True)
    if as_json:
        print_json(servers=list(map(_record, servers)))
    else:
        for server in servers:
            _print(server)
    refuse_if_any_is_hidden()
    if not servers:
        if not as_json:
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
    from strata_cli.base.text import printable
    from strata_cli.clients.registry import choose_server, refuse_if_any_is_hidden, running_servers, stop_server
    from strata_cli.commands.terminal import TerminalReporter

    if not running_servers(starting=True):
        refuse_if_any_is_hidden()
        print("No server is running.")
        return
    server = choose_server(port)
    with TerminalReporter(bars_only=True).task("Saving conversations and stopping"):
        stop_server(server)
    print(printable(f"Stopped {server.model} at {server.url}."))
