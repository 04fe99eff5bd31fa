"""Sends the server's log to its terminal and its file."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.text import printable
from strata_cli.clients.logs import LOG_VARIABLE, new_log, rotate_log

log = logging.getLogger("strata")

_PART_BYTES = 8 * 2**20  # of the log, which keeps the part before too


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar replaces it, to keep lines above itself.
        with suppress(OSError, ValueError):
            print(printable(self.format(record)), file=sys.stderr, flush=True)


class _FileHandler(logging.Handler):
    def __init__(self, path: Path, descriptor: int) -> None:
        super().__init__()
        self._path, self._descriptor = path, descriptor
        self._part, self._limit = 1, _PART_BYTES

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk
            if (size := os.fstat(self._descriptor).st_size) > self._limit:
                self._rotate(size)
            self._write(self.format(record))

    def _write(self, line: str) -> None:
        os.write(self._descriptor, f"{printable(line)}\n".encode(errors="replace"))

    def _rotate(self, size: int) -> None:
        try:
            rotate_log(self._path, self._descriptor, self._part + 1)
        except (OSError, StrataError) as error:
            self._limit = size + _PART_BYTES
            self._write(f"This log goes on growing, since it can't be rotated: {error}")
        else:
            self._part, self._limit = self._part + 1, _PART_BYTES


def start_logging() -> Path:
    handlers: list[logging.Handler]
    if inherited := os.environ.get(LOG_VARIABLE):
        path = Path(inherited)
        handlers = [_FileHandler(path, sys.stderr.fileno())]
    else:
        path = new_log()
        handlers = [_TerminalHandler(), _FileHandler(path, os.open(path, os.O_WRONLY | os.O_APPEND))]
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=handlers, force=True)
    log.setLevel(logging.INFO)
    return path
