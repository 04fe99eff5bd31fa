"""Talks to a running Strata server, so that a chat needn't load a second copy of its model."""

import http.client
import json
import socket
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Self, TypeVar
from urllib.parse import urlsplit

from strata_cli.base.errors import ContextOverflowError, RequestError, StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter, Update
from strata_cli.base.sampling import Sampling, with_defaults
from strata_cli.chat.conversation import Turn
from strata_cli.clients.address import NamedServer
from strata_cli.clients.registry import RunningServer, is_suspended, require_usable, why_unusable
from strata_cli.clients.wire import LOAD_ROUTE, STATUS_ROUTE, TURN_ROUTE, dump_turn, load_event
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.sessions.responder import Replying

Server = RunningServer | NamedServer
AnyServer = TypeVar("AnyServer", RunningServer, NamedServer)

_LOOK_SECONDS = 0.25
_STATUS_SECONDS = 5
_SUSPENDED_SECONDS = 3
_SILENCE_SECONDS = 120  # a server that is at work on a reply sends a heartbeat every few seconds
_MAX_ANSWER_BYTES = 64 * 10**6
NETWORK_ERRORS = (OSError, http.client.HTTPException)


class UnknownPackError(RequestError):
    """The server has no pack of that name."""


def _connect(server: Server, timeout: float | None) -> http.client.HTTPConnection:
    """The standard library's client, because its socket can be shut from another thread, and it uses no proxy."""
    address = urlsplit(server.url)
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    return kind(address.netloc, timeout=timeout)


def _path(server: Server, route: str) -> str:
    """Behind a reverse proxy, a server's address may have a path of its own."""
    return urlsplit(server.url).path.rstrip("/") + route


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _require_usable(server: Server) -> None:
    if isinstance(server, RunningServer):
        require_usable(server)


def _why_silent(server: Server) -> str:
    reason = why_unusable(server) if isinstance(server, RunningServer) else ""
    where = "" if isinstance(server, RunningServer) else " on its machine"
    return reason or (
        f"The server at {server.url} has stopped answering.\n`strata status`{where} shows whether it is still running."
    )


def fetch(server: Server, route: str, posted: Json | None = None) -> tuple[int, bytes]:
    """The status and the body, from a route that answers at once. Raises one of NETWORK_ERRORS."""
    method, body = ("GET", None) if posted is None else ("POST", json.dumps(posted))
    with closing(_connect(server, _STATUS_SECONDS)) as link:
        link.request(method, _path(server, route), body, server.headers)
        response = link.getresponse()
        return response.status, response.read(_MAX_ANSWER_BYTES)


def fetch_status(server: Server, *, brief: bool = False) -> Json:
    """`brief` leaves out the routing counts and the recent requests."""
    _require_usable(server)
    try:
        code, body = fetch(server, f"{STATUS_ROUTE}?brief" if brief else STATUS_ROUTE)
        status: Json = json.loads(body)
    except (*NETWORK_ERRORS, ValueError):
        raise StrataError(_why_silent(server)) from None
    if code != 200:
        raise StrataError(f"The server at {server.url} would not give its status: HTTP {code}.")
    return status


def describe_state(status: Json) -> str:
    engine, waiting = status["engine"], status["awaiting_model"]
    if status["state"] == "running" and engine:
        return f"{engine['running']} running, {engine['waiting'] + waiting} waiting"
    words = {
        "loading": "loading",
        "unloading": "unloading",
        "unloaded": "unloaded; the next request loads it",
        "stalled": "stalled: the engine is making no progress",
    }
    state = words.get(status["state"], "the engine is down; the next request starts it")
    return f"{state}, {waiting} waiting" if waiting else state


class LoadingWatch(ExitStack):
    """Shows here what a server is loading."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter, self._looked_at = reporter, 0.0
        self.answered_at = time.monotonic()
        self._shown: tuple[str, Update] | None = None

    def show(self, name: str, share: float | None) -> None:
        if not self._shown or self._shown[0] != name:
            self.close()
            self._shown = name, self.enter_context(self._reporter.task(name, None if share is None else 1))
        self._shown[1](share or 0)

    def look(self, server: Server) -> None:
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        try:
            status = fetch_status(server, brief=True)
        except StrataError:
            self.show("Waiting for the server, which is not answering", None)
            return
        self.answered_at = time.monotonic()
        if status["state"] == "loading" and status["tasks"]:
            self.show(status["tasks"][0]["name"], status["tasks"][0]["share"])
        elif not server.starting and (status["awaiting_model"] or status["state"] != "running"):
            self.show("Waiting for the server", None)


def _await_response(server: Server, link: http.client.HTTPConnection, reporter: Reporter) -> http.client.HTTPResponse:
    """Loading a model may take any time. A thread waits, since over TLS a socket is readable before any answer."""
    connection = link.sock
    connection.settimeout(None)
    with futures.ThreadPoolExecutor(1) as pool, ExitStack() as on_failure, LoadingWatch(reporter) as watch:
        on_failure.callback(_hang_up, connection)
        answer = pool.submit(link.getresponse)
        while not futures.wait([answer], _LOOK_SECONDS).done:
            _require_usable(server)
            watch.look(server)
            # A machine that is switched off closes no connection.
            if isinstance(server, NamedServer) and time.monotonic() - watch.answered_at > _SILENCE_SECONDS:
                raise TimeoutError
        response = answer.result()
        on_failure.pop_all()
    with suppress(OSError):  # it is closed already if the whole answer has been read
        connection.settimeout(_SILENCE_SECONDS)
    return response


def _post(
    server: Server, link: http.client.HTTPConnection, route: str, body: bytes, reporter: Reporter
) -> tuple[socket.socket, http.client.HTTPResponse]:
    """Raises what the server refuses the request for. It answers only once it has the model loaded."""
    _require_usable(server)
    with ExitStack() as on_failure:
        on_failure.callback(link.close)
        try:
            link.request("POST", _path(server, route), body, server.headers)
            connection = link.sock
            response = _await_response(server, link, reporter)
            refusal = json.load(response)["error"] if response.status != 200 else None
            code, message = (refusal.get("code"), refusal["message"]) if refusal else (None, None)
        except (*NETWORK_ERRORS, ValueError, LookupError, TypeError, AttributeError):  # a proxy's error has any shape
            raise StrataError(_why_silent(server)) from None
        if refusal and code == "context_length_exceeded":
            raise ContextOverflowError(refusal["n_prompt_tokens"], refusal["n_ctx"])
        if refusal:
            raise (UnknownPackError if response.status == 404 else RequestError)(message)
        on_failure.pop_all()
    return connection, response


def post_json(server: Server, route: str, body: Json, reporter: Reporter) -> Json:
    """For a route that may first load a model, and then answers whole."""
    with closing(_connect(server, _SILENCE_SECONDS)) as link:
        _, response = _post(server, link, route, json.dumps(body).encode(), reporter)
        try:
            answer: Json = json.load(response)
        except (*NETWORK_ERRORS, ValueError):
            raise StrataError(_why_silent(server)) from None
    return answer


def load_model(server: AnyServer, name: str, context: int | None = None, reporter: Reporter | None = None) -> AnyServer:
    """Returns once the server has that pack loaded, with at least that context."""
    facts = post_json(server, LOAD_ROUTE, {"model": name, "context": context}, reporter or Reporter())
    return replace(server, **facts, starting=False)


class _RemoteReply:
    def __init__(self, server: Server, turn: Turn, reporter: Reporter) -> None:
        self._server, self._cancelled, self._link = server, False, _connect(server, _SILENCE_SECONDS)
        body = dump_turn(server.model, replace(turn, streamed=True))
        self._socket, self._response = _post(server, self._link, TURN_ROUTE, body, reporter)

    def _hang_up_if_suspended(self, server: RunningServer, ended: threading.Event) -> None:
        """A suspended server's socket stays open. One that is soon resumed, as by `bg`, keeps its reply."""
        was_suspended = False
        while not ended.wait(_SUSPENDED_SECONDS):
            suspended = is_suspended(server)
            if suspended and was_suspended:
                _hang_up(self._socket)
            was_suspended = suspended

    def __iter__(self) -> Iterator[Event]:
        ended = threading.Event()
        if isinstance(self._server, RunningServer):
            threading.Thread(target=self._hang_up_if_suspended, args=(self._server, ended), daemon=True).start()
        with closing(self._link), suppress(*NETWORK_ERRORS, ValueError), ExitStack() as cleanup:
            cleanup.callback(ended.set)
            for line in self._response:
                if line.startswith(b"data: "):  # the rest are heartbeats
                    event = load_event(json.loads(line.removeprefix(b"data: ")))
                    yield event
                    if isinstance(event, Finish):
                        return
        if self._cancelled:
            yield Finish(FinishReason.CANCELLED)
        else:
            yield Finish(FinishReason.FAILED, _why_silent(self._server))

    def cancel(self) -> None:
        self._cancelled = True
        _hang_up(self._socket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class RemoteResponder:
    """Each request names its pack, so the replies stay that pack's if another client has the server switch."""

    def __init__(self, server: Server, sampling: Sampling) -> None:
        self._server, self._sampling = server, sampling
        self.name, self.context, self.sees_pictures = server.model, server.context, server.sees_pictures

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        return _RemoteReply(
            self._server, replace(turn, sampling=with_defaults(turn.sampling, self._sampling)), reporter
        )

    def close(self) -> None:
        """The server isn't this chat's to stop."""
