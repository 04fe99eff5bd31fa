"""The servers' log files: one for each run, of which the last few are kept."""

import re
import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.folders import log_folder
from strata_cli.base.ownership import is_own, own_path, write_own
from strata_cli.clients.folders import writable_folder
from strata_cli.clients.registry import (
    choose_server,
    is_other_version,
    refuse_if_any_is_hidden,
    running_servers,
    why_unusable,
)

LOG_VARIABLE = "_STRATA_SERVER_LOG"  # set for a server whose standard error is already its log
_LOGS_KEPT = 10
_FOLLOW_SECONDS = 0.25

_LOG_NAME = re.compile(r"serve-[0-9]{8}-[0-9]{6}-[0-9a-f]{4}(-[0-9]+)?\.log")
_HEADING = "Log of a server of Strata "
# Logs from before 0.2.0 have no heading, and are known by this line.
_UNHEADED_LOG = re.compile(rb"^[0-9-]{10} [0-9:]{8} Serving \S+ at http://", re.MULTILINE)


def _is_log(start: bytes) -> bool:
    return start.startswith(_HEADING.encode()) or _UNHEADED_LOG.search(start) is not None


def _own_logs() -> list[Path]:
    """Oldest first."""
    named = (path for path in writable_folder(log_folder()).glob("serve-*.log") if _LOG_NAME.fullmatch(path.name))
    return sorted(path for path in named if is_own(path, _is_log))


def _in_use() -> set[str]:
    return {server.log for server in running_servers(starting=True)}


def new_log() -> Path:
    """Creates it, readable by its owner alone, and deletes the oldest. Append to it."""
    folder, in_use = writable_folder(log_folder()), _in_use()
    for old in _own_logs()[:-_LOGS_KEPT]:
        if str(old) not in in_use:
            with suppress(OSError):  # Windows keeps a file that is being read
                old.unlink()
    log = own_path(folder / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log", lambda _: False)
    write_own(log, f"{_HEADING}{strata_cli.__version__}\n", _is_log)
    return log


def find_log(port: int | None) -> tuple[Path, bool]:
    """Also says whether its server is running."""
    if port is not None or _in_use():
        server = choose_server(port)
        if is_other_version(server):
            raise StrataError(why_unusable(server))
        return Path(server.log), True
    refuse_if_any_is_hidden()
    if latest := max(_own_logs(), key=lambda path: path.stat().st_mtime, default=None):
        return latest, False
    raise StrataError("No server has run yet, so there is no log.\nStart one with `strata serve --background`.")


def read_log(path: Path, last: int, *, follow: bool) -> Iterator[str]:
    """Its last lines, and with `follow`, those that come until its server has stopped."""
    if not path.exists():
        raise StrataError(f"The log {path} has been deleted.\nThe server begins a new one when it is next started.")
    with path.open("rb") as file:
        text, is_live = b"".join(deque(file, min(last, sys.maxsize))), follow
        while True:
            *lines, text = text.split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)
            if not is_live:
                break
            is_live = str(path) in _in_use()
            time.sleep(_FOLLOW_SECONDS)  # also after it has gone, for its last words
            text += file.read()
    if text:
        yield text.decode(errors="replace")
