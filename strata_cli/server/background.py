"""Starts a server that outlives the command that started it."""

import os
import subprocess
import sys
import time
import uuid
from dataclasses import asdict
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.folders import log_folder
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.settings import chosen
from strata_cli.server.registry import RunningServer, running_servers

LOG_VARIABLE = "_STRATA_SERVER_LOG"
_LOGS_KEPT = 10


def _new_log() -> Path:
    folder = log_folder()
    folder.mkdir(parents=True, exist_ok=True)
    in_use = {server.log for server in running_servers()}
    for old in sorted(folder.glob("serve-*.log"))[:-_LOGS_KEPT]:
        if str(old) not in in_use:
            old.unlink(missing_ok=True)
    return folder / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"


def start_in_background(pack: Path, engine: EngineOptions, server: ServerOptions) -> RunningServer:
    """Returns once it is ready for requests."""
    log = _new_log()
    # Through the environment, where other users can't see the API key as they could on a command line.
    options = {f"STRATA_{k.upper()}": str(v) for k, v in (chosen(engine) | asdict(server)).items() if v is not None}
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "strata_cli", "serve", str(pack)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | options | {LOG_VARIABLE: str(log), "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    try:
        while process.poll() is None:
            for running in running_servers():
                if running.log == str(log):
                    return running
            time.sleep(0.05)
    except BaseException:
        process.kill()
        raise
    said = log.read_text(encoding="utf-8", errors="replace")
    raise StrataError(said.rpartition("Error: ")[2].strip() or f"The server stopped as it started. See {log}.")
