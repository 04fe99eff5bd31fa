"""No client, and no passing shortage, ends the accepting of connections."""

import errno
import socket
import struct
import sys
from asyncio import proactor_events, selector_events

import httpx2
import pytest

from strata_cli.server import listening
from tests.support.scripted import ScriptedModel, scripted_server

RESET_ON_CLOSE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
LOOP = proactor_events.BaseProactorEventLoop if sys.platform == "win32" else selector_events.BaseSelectorEventLoop


def is_healthy(url):
    """On a new connection."""
    return httpx2.get(url.join("/health"), trust_env=False, timeout=60).status_code == 200


def test_clients_that_reset_their_connections_leave_the_server_listening_and_its_log_clean(caplog):
    with scripted_server(ScriptedModel("Hi")) as client:
        for sent in [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"] * 20:
            with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
                connection.sendall(sent)
        assert is_healthy(client.base_url)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("number", "is_logged"), [(errno.ECONNRESET, False), (errno.EMFILE, True)])
def test_an_error_in_accepting_is_not_the_last(monkeypatch, caplog, number, is_logged):
    accept, errors = LOOP.sock_accept, [OSError(number, "refused by the test")]

    async def fail_once(loop, listener):
        if errors:
            raise errors.pop()
        return await accept(loop, listener)

    monkeypatch.setattr(LOOP, "sock_accept", fail_once)
    monkeypatch.setattr(listening, "_PAUSE_SECONDS", 0)
    with scripted_server(ScriptedModel("Hi")) as client:
        assert is_healthy(client.base_url) and not errors
    assert ("refused by the test" in caplog.text) == is_logged
