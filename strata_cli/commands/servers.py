import typer

from strata_cli.commands.flags import PortOption


def status() -> None:
    """Show the servers that are running. Exits with 3 if there are none."""
    from strata_cli.server.registry import running_servers

    servers = running_servers()
    for server in servers:
        print(f"{server.model} at {server.url} (process {server.pid}, context {server.context:,} tokens)")
        if server.log:
            print(f"  log: {server.log}")
    if not servers:
        print("No server is running.")
        raise typer.Exit(3)


def stop(port: PortOption = None) -> None:
    """Stop the running server."""
    from strata_cli.server.registry import running_servers, stop_server, the_server

    if not running_servers():
        print("No server is running.")
        return
    server = the_server(port)
    stop_server(server)
    print(f"Stopped {server.model} at {server.url}.")
