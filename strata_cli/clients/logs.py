"""The servers' log files: one for each run, of which the last few are kept.

A log that has grown too long is copied to NAME.log.1 and begun again in place. It can't be renamed: a background
server's standard error is that very file, and Windows renames no file that is open.
"""

import io
import os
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
from strata_cli.base.ownership import delete_own, is_own, own_path, write_own
from strata_cli.clients.folders import writable_folder
from strata_cli.clients.registry import choose_server, refuse_if_any_is_hidden, running_servers, why_unusable

LOG_VARIABLE = "_STRATA_SERVER_LOG"  # set for a server whose standard error is already its log
_LOGS_KEPT = 10
_FOLLOW_SECONDS = 0.25

_LOG_NAME = re.compile(r"serve-[0-9]{8}-[0-9]{6}-[0-9a-f]{4}(-[0-9]+)?\.log")
_HEADING = "Log of a server of Strata "
# Logs from before 0.2.0 have no heading, and are known by this line.
_UNHEADED_LOG = re.compile(rb"^[0-9-]{10} [0-9:]{8} Serving \S+ at http://", re.MULTILINE)


def _is_log(start: bytes) -> bool:
    return start.startswith(_HEADING.encode()) or _UNHEADED_LOG.search(start) is not None


def _earlier_part(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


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
            with suppress(OSError):
                delete_own(_earlier_part(old), _is_log)
                delete_own(old, _is_log)
    log = own_path(folder / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log", lambda _: False)
    write_own(log, f"{_HEADING}{strata_cli.__version__}\n", _is_log)
    return log


def rotate_log(log: Path, descriptor: int, part: int) -> None:
    """`descriptor` is the one that the log is written by. `part` makes the new heading differ from the last."""
    write_own(_earlier_part(log), log.read_bytes().decode(errors="replace"), _is_log)
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)  # on Windows, a handle that was inherited doesn't append by itself
    heading = f"{_HEADING}{strata_cli.__version__}, part {part}. The part before is in {_earlier_part(log).name}\n"
    os.write(descriptor, heading.encode())


def find_log(port: int | None) -> tuple[Path, bool]:
    """Also says whether its server is running."""
    if port is not None or _in_use():
        server = choose_server(port)
        if not server.log:  # releases before 0.2.0 kept none in the foreground
            raise StrataError(why_unusable(server))
        return Path(server.log), True
    refuse_if_any_is_hidden()
    if latest := max(_own_logs(), key=lambda path: path.stat().st_mtime, default=None):
        return latest, False
    raise StrataError("No server has run yet, so there is no log.\nStart one with `strata serve --background`.")


def _read_earlier_part(log: Path) -> bytes:
    with suppress(OSError):
        if is_own(_earlier_part(log), _is_log):
            return _earlier_part(log).read_bytes()
    return b""


class _Reader:
    """Keeps its place in a log, also when that is begun again, which its first line shows."""

    def __init__(self, log: Path) -> None:
        self._log, self._heading, self._position = log, b"", 0

    def read_more(self) -> bytes:
        with suppress(FileNotFoundError), self._log.open("rb", buffering=0) as file:
            file.seek(self._position)
            text = file.read()
            file.seek(0)
            heading = file.readline()  # last, so that it vouches for the text
            if heading == self._heading:
                self._position += len(text)
                return text
            if heading.endswith(b"\n"):  # or it is being begun at this moment
                earlier = _read_earlier_part(self._log)
                unread = earlier[self._position :] if earlier.startswith(self._heading) else earlier
                text = file.read()
                self._heading, self._position = heading, len(heading) + len(text)
                return unread + heading + text
        return b""


def read_log(path: Path, last: int, *, follow: bool) -> Iterator[str]:
    """Its last lines, and with `follow`, those that come until its server has stopped."""
    if not path.exists():
        raise StrataError(f"The log {path} has been deleted.\nThe server begins a new one when it is next started.")
    reader = _Reader(path)
    text, is_live = b"".join(deque(io.BytesIO(reader.read_more()), min(last, sys.maxsize))), follow
    while True:
        *lines, text = text.split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
        if not is_live:
            break
        is_live = str(path) in _in_use()
        time.sleep(_FOLLOW_SECONDS)  # also after it has gone, for its last words
        text += reader.read_more()
    if text:
        yield text.decode(errors="replace")
