"""Starts a server that outlives the command that started it."""

import os
import subprocess
import time
from dataclasses import asdict
from pathlib import Path

from strata_cli.base.child import python_module
from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import chosen
from strata_cli.clients.logs import LOG_VARIABLE, new_log
from strata_cli.clients.registry import RunningServer, running_servers
from strata_cli.clients.remote import LoadingWatch


def start_in_background(model: Path, engine: EngineOptions, server: ServerOptions, reporter: Reporter) -> RunningServer:
    """`model` is a pack's folder, or a file that has been packed. Returns once the server is ready for requests."""
    log = new_log()
    # Through the environment, where other users can't see the API key as they could on a command line.
    options = {f"STRATA_{k.upper()}": str(v) for k, v in (chosen(engine) | asdict(server)).items() if v is not None}
    command, variables = python_module("strata_cli")
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*command, "serve", str(model)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | options | variables | {LOG_VARIABLE: str(log), "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    try:
        with LoadingWatch(reporter) as watch:
            watch.show(f"Loading {model.name}", 0)
            while process.poll() is None:
                running = next((each for each in running_servers(starting=True) if each.log == str(log)), None)
                if running and not running.starting:
                    if running.notices:
                        reporter.notice(running.notices)
                    return running
                if running:
                    watch.look(running)
                time.sleep(0.05)
    except BaseException:
        process.kill()
        raise
    _, marker, error = log.read_text(encoding="utf-8", errors="replace").rpartition("\nError: ")
    raise StrataError(error.strip() if marker else f"The server stopped as it started. See {log}.")
