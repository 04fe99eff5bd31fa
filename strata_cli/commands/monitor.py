from strata_cli.base.errors import StrataError
from strata_cli.commands.flags import PortOption


def monitor(port: PortOption = None) -> None:
    """Watch the running server."""
    from strata_cli.clients.registry import the_server
    from strata_cli.commands.terminal import has_terminal
    from strata_cli.tui.monitor import MonitorApp

    server = the_server(port, starting=True)
    if not has_terminal():
        raise StrataError("The monitor needs a terminal.\nIn a script, use `strata status` or the server's /metrics.")
    MonitorApp(server).run()
