"""Sends the server's log to its terminal and its file."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from strata_cli.base.text import printable
from strata_cli.clients.logs import LOG_VARIABLE, new_log

log = logging.getLogger("strata")


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
        with suppress(OSError, ValueError):
            print(printable(self.format(record)), file=sys.stderr, flush=True)


def start_logging() -> Path:
    handlers: list[logging.Handler] = [_TerminalHandler()]
    if not (path := os.environ.get(LOG_VARIABLE)):
        path = str(new_log())
        handlers.append(logging.FileHandler(path, encoding="utf-8", errors="replace"))
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=handlers, force=True)
    log.setLevel(logging.INFO)
    return Path(path)
