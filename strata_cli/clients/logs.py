"""The servers' log files: one for each run, of which the last few are kept."""

import sys
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.folders import log_folder
from strata_cli.clients.registry import running_servers, the_server

LOG_VARIABLE = "_STRATA_SERVER_LOG"  # set for a server whose standard error is already its log
_LOGS_KEPT = 10
_FOLLOW_SECONDS = 0.25


def _in_use() -> set[str | None]:
    return {server.log for server in running_servers(starting=True)}


def new_log() -> Path:
    folder, in_use = log_folder(), _in_use()
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("serve-*.log"))[:-_LOGS_KEPT]:
        if str(old) not in in_use:
            with suppress(OSError):  # Windows keeps a file that is being read
                old.unlink()
    return folder / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"


def find_log(port: int | None) -> tuple[Path, bool]:
    """Also says whether its server is running."""
    if port is not None or _in_use():
        server = the_server(port, starting=True)
        if not server.log:
            raise StrataError(f"The server at {server.url} logs only to the terminal that it runs in.\nLook there.")
        return Path(server.log), True
    if latest := max(log_folder().glob("serve-*.log"), key=lambda path: path.stat().st_mtime, default=None):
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
