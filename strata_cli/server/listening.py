"""Accepts connections for uvicorn.

asyncio's own servers won't do. On Windows, they close the listening socket for good after any error in accepting, as
when a client has reset its connection first. Its other loop there, the selector, fails beyond 512 sockets.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from strata_cli.server.accounts import Peer
from strata_cli.server.log_output import log

# Windows's ERROR_UNEXP_NET_ERR, ERROR_NETNAME_DELETED and WSAENOTCONN. To Python, none is a ConnectionError.
_CONNECTION_GONE = (59, 64, 10057)
_PAUSE_SECONDS = 1  # after running out of sockets or memory


def _is_lost_client(error: BaseException | None) -> bool:
    return isinstance(error, ConnectionError) or getattr(error, "winerror", None) in _CONNECTION_GONE


def _log_unless_lost_client(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """On Windows, asyncio would log a traceback for each client that resets its connection."""
    if not _is_lost_client(context.get("exception")):
        loop.default_exception_handler(context)


class HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener

    def run_until_told(self) -> None:
        """Until `should_exit` is set."""
        self.run(sockets=[])

    async def main_loop(self) -> None:
        asyncio.get_running_loop().set_exception_handler(_log_unless_lost_client)
        with self._listener:
            self._listener.setblocking(False)
            async with asyncio.TaskGroup() as tasks:
                accepting = tasks.create_task(self._accept(tasks))
                await super().main_loop()
                accepting.cancel()

    async def _accept(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                if not _is_lost_client(error):
                    log.warning("Can't accept a connection: %s", error)
                    await asyncio.sleep(_PAUSE_SECONDS)
            else:
                tasks.create_task(self._attach(connection))

    async def _attach(self, connection: socket.socket) -> None:
        # asyncio leaves this out on Windows, where each token would wait for the last one's ACK.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)
        except OSError:  # the client has gone
            connection.close()

    def _protocol(self) -> H11Protocol:
        """For one connection. Each of its requests finds the same Peer in its state."""
        return H11Protocol(config=self.config, server_state=self.server_state, app_state={"peer": Peer()})
