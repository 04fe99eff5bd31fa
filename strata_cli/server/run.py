"""Runs the server in this process until it is told to stop."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import uvicorn

from strata_cli.base.errors import StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.clients.registry import RunningServer, registered
from strata_cli.server.app import make_app
from strata_cli.server.host import Host, ModelRecord, ModelSource
from strata_cli.server.listening import HttpServer
from strata_cli.server.log_output import log, start_logging
from strata_cli.server.service import Service

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep idle connections, so that none is closed as it is reused
_OPEN_FILES = 10_240  # each waiting request has a socket. macOS allows 256 by default, and at most this many.


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _stop_only_once(host: Host) -> None:
    """A second `strata stop`, or a hang-up after it, must not cut the saving short. A second Ctrl+C does."""

    def stop(number: int, _: object) -> None:
        if not host.closing:
            sys.exit(128 + number)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    signal.signal(signal.SIGTERM, stop)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, stop)  # Ctrl+Break
    elif signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, stop)


@contextmanager
def claim_port(options: ServerOptions) -> Iterator[socket.socket]:
    """Done before the model loads, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        )
        with socket.socket(family, kind, protocol) as listener:
            if sys.platform != "win32":  # there, it would let two servers share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(2048)
            claimed = listener.dup()
    except (OSError, UnicodeError) as error:
        raise StrataError(
            f"Can't listen on {options.host} port {options.port}: {getattr(error, 'strerror', error)}.\n"
            "Choose another --port or --host. `strata status` lists Strata's own servers."
        ) from None
    with claimed:
        yield claimed


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def answering(host: Host, listener: socket.socket, options: ServerOptions) -> Iterator[str]:
    """Answers HTTP on another thread, and yields the URL."""
    service = Service(host, options)
    config = uvicorn.Config(
        make_app(service, options),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,  # or a client could give any address as its own, and be taken for that account
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    server, url = HttpServer(config, listener), _url(listener)

    def run() -> None:
        try:
            server.run_until_told()
        finally:
            host.stop()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
        service.encoders.close()


def serve(
    source: ModelSource,
    listener: socket.socket,
    options: ServerOptions,
    terminal: Reporter,
    *,
    saves_conversations: bool,
) -> None:
    """Models are loaded on this thread, where a signal can interrupt that, and /health answers meanwhile."""

    def announce(record: ModelRecord) -> None:
        plan = record.info.plan
        facts = replace(server, model=record.name, context=plan.context, parallel=plan.sequences, starting=False)
        notices = "\n".join(host.reporter.take_notices())
        try:
            update(replace(facts, sees_pictures=record.info.sees_pictures, notices=notices))
        except OSError as error:  # a full disk must not cost the model that has just loaded
            if host.loads == 1:
                raise
            log.warning("`strata status` will show the wrong model: %s", error)
        log.info("Serving %s at %s", record.name, server.url)

    log_path, host = start_logging(), Host(source, terminal, options.idle_unload)
    _stop_only_once(host)
    _allow_many_connections()
    with answering(host, listener, options) as url:
        server = RunningServer(
            pid=os.getpid(),
            url=url,
            model=host.name,
            context=0,
            parallel=0,
            sees_pictures=False,
            api_key=options.api_key,
            log=str(log_path),
            starting=True,
            host=listener.getsockname()[0],
            saves_conversations=saves_conversations,
        )
        with registered(server) as update:
            try:
                host.run(announce)
            except (KeyboardInterrupt, SystemExit):
                if not host.loads:
                    raise
    log.info("Stopped")
