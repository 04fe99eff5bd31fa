"""The servers that are running: which there are, whether one can be used, and how one is stopped."""

import _thread
import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.ownership import delete_own, is_own, json_starting_with, write_own
from strata_cli.clients.records import RunningServer as RunningServer
from strata_cli.clients.records import holding_record, read_records, this_code

GRACE_SECONDS = 75  # the engine gets a minute of it to save its conversations

# Windows has no signal that lets another process clean up, so there `stop` leaves a request beside the record.
# Others may be able to write there, so the request repeats a key from the record, which they can't read.
_STOPS_BY_FILE = sys.platform == "win32"
_is_stop_request = json_starting_with("stop_strata_server")
_POLL_SECONDS = 0.1


def _stop_request_of(record: Path) -> Path:
    return record.with_suffix(".stop")


def _delete_stop_request(record: Path) -> None:
    with suppress(OSError):
        delete_own(_stop_request_of(record), _is_stop_request)


def _stop_request(server: RunningServer) -> str:
    return json.dumps({"stop_strata_server": server.stop_key})


@contextmanager
def registered(server: RunningServer) -> Iterator[Callable[[RunningServer], None]]:
    """Yields a function that brings the record up to date. A request to stop acts as SIGTERM does."""
    server, ended = replace(server, stop_key=secrets.token_hex(16)), threading.Event()

    def watch(request: Path) -> None:
        while not ended.wait(_POLL_SECONDS):
            if is_own(request, lambda start: secrets.compare_digest(start, _stop_request(server).encode())):
                _thread.interrupt_main(signal.SIGTERM)
                return

    with holding_record(server) as (record, update):
        if _STOPS_BY_FILE:
            threading.Thread(target=watch, args=(_stop_request_of(record),), daemon=True).start()
        try:
            yield lambda facts: update(replace(facts, stop_key=server.stop_key))
        finally:
            ended.set()
            _delete_stop_request(record)


def running_servers(*, starting: bool = False) -> list[RunningServer]:
    """With `starting`, also those that are still loading their first model."""
    servers = read_records().running.values()
    return sorted((server for server in servers if starting or not server.starting), key=lambda server: server.port)


def refuse_if_any_is_hidden() -> None:
    """Call it before saying that no server is running."""
    if unreadable := read_records().unreadable:
        raise StrataError(
            f"A server may be running, but {unreadable[0]} can't be read.\n"
            "Run this as the user who started the server, and with the same version of Strata."
        )


def is_suspended(server: RunningServer) -> bool:
    try:
        return psutil.Process(server.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def is_other_version(server: RunningServer) -> bool:
    return server.version != strata_cli.__version__ or server.code != this_code()


def why_unusable(server: RunningServer) -> str:
    """With the next step, on a line of its own. Empty if the server can be used."""
    if is_other_version(server):
        if server.version == strata_cli.__version__:
            origin = "runs other code than this Strata, as after an update"
        else:
            started_by = f"Strata {server.version}" if server.version else "an earlier Strata"
            origin = f"was started by {started_by}, and this is {strata_cli.__version__}"
        return f"The server at {server.url} {origin}.\nIt must be restarted: run `strata stop`, and start it again."
    if is_suspended(server):
        return (
            f"The server at {server.url} is suspended, as by Ctrl+Z.\n"
            "Resume it with `fg` or `bg` in its terminal, or run `strata stop`."
        )
    return ""


def require_usable(server: RunningServer) -> None:
    if reason := why_unusable(server):
        raise StrataError(reason)


def choose_server(port: int | None) -> RunningServer:
    """The one on that port, or the only one, whatever its state and version."""
    servers = [server for server in running_servers(starting=True) if port in (None, server.port)]
    if not servers:
        refuse_if_any_is_hidden()
        where = f" on port {port}" if port else ""
        raise StrataError(f"No server is running{where}.\nStart one with `strata serve --background`.")
    if len(servers) > 1:
        ports = ", ".join(str(server.port) for server in servers)
        raise StrataError(f"Several servers are running, on ports {ports}.\nChoose one with --port.")
    return servers[0]


def the_server(port: int | None, *, starting: bool = False) -> RunningServer:
    """As `choose_server`, but only one that can be used."""
    server = choose_server(port)
    require_usable(server)
    if server.starting and not starting:
        raise StrataError(f"The server is still loading {server.model}.\n`strata status` shows how far it is.")
    return server


def _record_of(server: RunningServer) -> Path | None:
    """None once it has stopped."""
    running = read_records().running
    return next((path for path, each in running.items() if (each.pid, each.url) == (server.pid, server.url)), None)


def _resume(process: psutil.Process) -> None:
    """A suspended process acts on no request to stop, and its engine must run to save the conversations."""
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if each.status() == psutil.STATUS_STOPPED:
                each.resume()


def stop_server(server: RunningServer) -> None:
    """Returns once it has saved its conversations and ended. Raises if it had to be killed."""
    if not (record := _record_of(server)):
        return
    try:
        process = psutil.Process(server.pid)
        # With a folder shared between containers, the number may be of another namespace.
        if server.pid == os.getpid() or "serve" not in process.cmdline():
            raise psutil.AccessDenied
        if not _STOPS_BY_FILE:
            process.terminate()
        elif server.version:
            write_own(_stop_request_of(record), _stop_request(server), _is_stop_request)
        else:
            _kill(server, process, "is too old to be asked to stop")
        _wait_or_kill(server, process)
    except psutil.Error:
        if _record_of(server):
            raise StrataError(
                f"The server at {server.url} belongs to another user or container.\nStop it from there."
            ) from None
    finally:
        _delete_stop_request(record)


def _kill(server: RunningServer, process: psutil.Process, reason: str) -> NoReturn:
    process.kill()
    raise StrataError(
        f"The server at {server.url} {reason}, so it was killed.\n"
        "Conversations that it had not saved will be read again. `strata logs` shows what it was doing."
    )


def _wait_or_kill(server: RunningServer, process: psutil.Process) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > deadline:
            _kill(server, process, f"did not stop in {GRACE_SECONDS} s")
        _resume(process)
        time.sleep(_POLL_SECONDS)
