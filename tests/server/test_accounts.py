"""On a server with no key, each account of the machine has its own conversations."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx2
import psutil
import pytest

from strata_cli.clients.wire import TURN_ROUTE, dump_turn
from strata_cli.engine.types.request import CacheScope
from strata_cli.server import accounts, app
from strata_cli.server.accounts import OWNER, UNKNOWN, account_by_process, account_of
from tests.support.engines import turn
from tests.support.program import UNDER_WINE, eventually
from tests.support.scripted import ScriptedModel, scripted_server

HELLO = [{"role": "user", "content": "Hello"}]
NOBODY = 65534
AS_NOBODY = f"""
import os, socket, sys
os.setuid({NOBODY})
link = socket.socket()
link.connect((b"127.0.0.1", int(sys.argv[1])))
input()
"""


@contextmanager
def connection(host="127.0.0.1", family=socket.AF_INET):
    """Yields the client's socket, and the two addresses as the server sees them."""
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server((host.removeprefix("::ffff:"), 0), family=family))
            client = stack.enter_context(socket.create_connection((host, listener.getsockname()[1])))
        except OSError:
            pytest.skip("this machine has no IPv6")
        accepted = stack.enter_context(listener.accept()[0])
        yield client, (accepted.getpeername()[:2], accepted.getsockname()[:2])


@pytest.mark.parametrize(
    ("host", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6), ("::ffff:127.0.0.1", socket.AF_INET)]
)
@pytest.mark.skipif(UNDER_WINE, reason="Wine doesn't say which process has a socket")
def test_the_servers_own_account_is_the_owner(host, family):
    with connection(host, family) as (_, ends):
        assert account_of(*ends) == OWNER


def test_a_client_that_has_gone_is_not_taken_for_the_owner_and_another_machine_is_an_account():
    with connection() as (client, ends):
        client.close()
        assert account_of(*ends) not in (OWNER, "uid:0")
    assert account_of(("192.0.2.7", 5000), ("192.0.2.1", 8080)) == "address:192.0.2.7"


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_told_apart_by_either_method():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", AS_NOBODY, str(listener.getsockname()[1])]
        listener.settimeout(60)
        with subprocess.Popen(command, stdin=subprocess.PIPE) as stranger, listener.accept()[0] as accepted:
            ends = accepted.getpeername(), accepted.getsockname()
            found = account_of(*ends), account_by_process(*ends)
            stranger.communicate(b"\n")
    assert OWNER not in found and found[0] != UNKNOWN


@pytest.mark.skipif(UNDER_WINE, reason="Wine doesn't say which process has a socket")
def test_where_other_users_sockets_are_hidden_the_owner_is_still_found_and_no_two_strangers_are_one(monkeypatch):
    def deny(*_):
        raise psutil.AccessDenied

    with connection() as (_, ends):
        assert account_by_process(*ends) == OWNER
        monkeypatch.setattr(psutil, "net_connections", deny)
        assert account_by_process(*ends) == OWNER
        monkeypatch.setattr(psutil.Process, "net_connections", deny)
        assert len({OWNER, UNKNOWN, account_by_process(*ends), account_by_process(*ends)}) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it hides Linux's table of sockets")
def test_where_the_system_does_not_say_each_connection_is_an_account_of_its_own(monkeypatch):
    monkeypatch.setattr(accounts, "_SOCKET_TABLES", ())
    with connection() as (_, first), connection() as (_, second):
        assert len({OWNER, account_of(*first), account_of(*second)}) == 3


def post_on_every_route(client):
    claimed = replace(turn("Hello"), cache_scope=CacheScope(account="claimed", chat="7"))
    client.post(TURN_ROUTE, content=dump_turn("scripted", claimed)).raise_for_status()
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"):
        body = {"/v1/completions": {"prompt": "Hello"}, "/v1/responses": {"input": "Hello"}}.get(
            path, {"messages": HELLO}
        )
        client.post(path, content=json.dumps(body), headers={"x-forwarded-for": "192.0.2.7"}).raise_for_status()


@pytest.mark.slow
def test_every_route_has_the_account_of_its_connection_whatever_the_client_says(monkeypatch):
    def seen(**options):
        model = ScriptedModel("Hi")
        with scripted_server(model, **options) as client:
            client.headers["x-api-key"] = "sesame"
            post_on_every_route(client)
        return [request.cache_scope.account for request in model.engine.requests]

    assert seen() == [OWNER] * 5
    monkeypatch.setattr(app, "account_of", lambda *_: "ann")
    assert seen() == ["ann"] * 5
    assert seen(api_key="sesame") == [OWNER] * 5


@pytest.mark.slow
def test_one_account_learns_nothing_of_anothers_requests_from_the_status_or_the_metrics(monkeypatch):
    def connected(account):
        monkeypatch.setattr(app, "account_of", lambda *_: account)
        client = stack.enter_context(httpx2.Client(base_url=owner.base_url, trust_env=False, timeout=60))
        client.get("/props")
        return client

    def counts(client):
        status = client.get("/_strata/status").json()
        return [len(status[name]) for name in ("recent", "refused", "open", "tasks")]

    model = ScriptedModel("Hi")
    with scripted_server(model) as owner, ExitStack() as stack:
        owner.get("/props")
        ann, bob = connected("ann"), connected("bob")
        ann.post("/v1/completions", json={"prompt": "a"})
        ann.post("/v1/completions", json={})
        model.engine.pause_after = 0
        with ann.stream("POST", "/v1/completions", json={"prompt": "abcd", "stream": True}):
            eventually(lambda: counts(owner) == [1, 1, 1, 1])
            assert counts(bob) == [0, 0, 0, 0] and counts(connected("ann")) == [1, 1, 1, 1]
        assert bob.get("/_strata/status").json()["totals"] == {}
        for words in ('kind="cached"', 'phase="prompt"', "strata_kv_cache_tokens", "strata_prefix_cache_bytes"):
            assert words in owner.get("/metrics").text and words not in bob.get("/metrics").text
        assert "strata_replies_total" in bob.get("/metrics").text
