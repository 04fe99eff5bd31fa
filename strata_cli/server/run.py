"""Runs the server in this process until it is told to stop."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from strata_cli.base.errors import StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.server.app import make_app
from strata_cli.server.background import LOG_VARIABLE
from strata_cli.server.ledger import log
from strata_cli.server.registry import RunningServer, registered
from strata_cli.server.service import Service

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep idle connections, so that none is closed as it is reused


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
            listener.listen(1024)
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


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would raise the signal again afterwards, which skips cleaning up.
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._service.shut_down)
        await super().shutdown(sockets)


def serve(model: ChatModel, listener: socket.socket, options: ServerOptions) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    service, info = Service(model, options.queue), model.engine.info
    config = uvicorn.Config(
        make_app(service, options),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    record = RunningServer(
        pid=os.getpid(),
        url=_url(listener),
        model=model.name,
        context=info.plan.context,
        parallel=model.engine.spec.options.parallel,
        sees_pictures=info.sees_pictures,
        api_key=options.api_key,
        log=os.environ.get(LOG_VARIABLE),
    )
    with registered(record):
        log.info("Serving %s at %s", model.name, record.url)
        _Server(config, service).run([listener])
    log.info("Stopped")
