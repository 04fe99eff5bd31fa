from strata_cli.commands.flags import PortOption


def monitor(port: PortOption = None) -> None:
    """Watch the running server."""
    from strata_cli.clients.registry import the_server
    from strata_cli.tui.monitor import MonitorApp

    MonitorApp(the_server(port, starting=True)).run()
