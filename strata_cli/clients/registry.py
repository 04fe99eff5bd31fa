"""The servers that are running.

Each holds a lock on a file named after its process for as long as it lives. The system drops the lock however the
process ends, so a record that a crash left behind is never mistaken for whichever process has its number now.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from strata_cli.base.errors import StrataError
from strata_cli.base.files import write_atomically
from strata_cli.base.folders import data_folder

_FORMAT = 1
_GRACE_SECONDS = 75  # the engine gets a minute of it to save its conversations


@dataclass(frozen=True)
class RunningServer:
    pid: int
    url: str
    model: str
    context: int
    parallel: int
    sees_pictures: bool
    api_key: str | None  # the record is readable by its owner alone
    log: str | None
    starting: bool = False  # until its first model has loaded, when the facts about that are filled in

    @property
    def port(self) -> int:
        return int(self.url.rsplit(":", 1)[1])

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def _record_path(pid: int) -> Path:
    return data_folder() / "servers" / f"{pid}.json"


@contextmanager
def registered(server: RunningServer) -> Iterator[Callable[[RunningServer], None]]:
    """Yields a function that brings the record up to date."""

    def write(record: RunningServer) -> None:
        write_atomically(path, json.dumps({"format": _FORMAT, **asdict(record)}))

    path = _record_path(server.pid)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        write(server)
        try:
            yield write
        finally:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        path.with_suffix(".lock").unlink()


def _is_alive(path: Path) -> bool:
    try:
        with FileLock(path.with_suffix(".lock"), blocking=False):
            path.unlink(missing_ok=True)
    except Timeout:
        return True
    with suppress(OSError):
        path.with_suffix(".lock").unlink()
    return False


def running_servers(*, starting: bool = False) -> list[RunningServer]:
    """With `starting`, also those that are still loading their first model."""
    servers = []
    for path in _record_path(0).parent.glob("*.json"):
        with suppress(OSError, ValueError, TypeError):
            if _is_alive(path):
                stored = dict(json.loads(path.read_text(encoding="utf-8")))
                servers.append(RunningServer(**{k: v for k, v in stored.items() if k in RunningServer.__annotations__}))
    return sorted((server for server in servers if starting or not server.starting), key=lambda server: server.port)


def the_server(port: int | None, *, starting: bool = False) -> RunningServer:
    servers = [server for server in running_servers(starting=True) if port in (None, server.port)]
    if not servers:
        where = f" on port {port}" if port else ""
        raise StrataError(f"No server is running{where}.\nStart one with `strata serve --background`.")
    if len(servers) > 1:
        ports = ", ".join(str(server.port) for server in servers)
        raise StrataError(f"Several servers are running, on ports {ports}.\nChoose one with --port.")
    if servers[0].starting and not starting:
        raise StrataError(f"The server is still loading {servers[0].model}.\n`strata status` shows how far it is.")
    return servers[0]


def stop_server(server: RunningServer) -> None:
    try:
        process = psutil.Process(server.pid)
        # With a folder shared between containers, the number may be of another namespace.
        if server.pid == os.getpid() or "serve" not in process.cmdline() or not _is_alive(_record_path(server.pid)):
            raise psutil.AccessDenied
        process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.05)
    except psutil.Error:
        if _is_alive(_record_path(server.pid)):
            raise StrataError(
                f"The server at {server.url} belongs to another user or container.\nStop it from there."
            ) from None
