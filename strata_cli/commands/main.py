"""The `strata` program: its commands, and what becomes of errors."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.text import printable
from strata_cli.commands import bench, chat, completion, connect, doctor, launch, models, monitor, pack, serve, servers
from strata_cli.commands.other_habits import HelpfulGroup

app = typer.Typer(
    cls=HelpfulGroup,
    help="Runs large mixture-of-experts GGUF models on an ordinary PC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (chat.chat, serve.serve, pack.pack, bench.bench):
    app.command()(command)
for command in (servers.status, servers.logs, servers.stop, monitor.monitor):
    app.command()(command)
app.add_typer(models.app, name="models")
app.command(cls=launch.LaunchCommand)(launch.launch)
app.command()(connect.connect)
app.command()(doctor.doctor)
app.command()(completion.completion)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"strata {strata_cli.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    from strata_cli.engine.kv.deletion import expire_cache

    expire_cache()


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up as Ctrl+C does
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    try:
        app(prog_name="strata")
    except StrataError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except OSError as error:
        where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes) else ""
        advice = "Check the permissions and the free space, or set STRATA_HOME to another folder."
        sys.exit(printable(f"Error: {error.strerror or error}{where}.\n{advice}"))
