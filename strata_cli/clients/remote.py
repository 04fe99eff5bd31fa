"""Talks to a running Strata server, so that a chat needn't load a second copy of its model."""

import http.client
import json
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Self
from urllib.parse import urlsplit

from strata_cli.base.errors import ContextOverflowError, RequestError, StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter, Update
from strata_cli.base.sampling import Sampling, chosen_sampling, with_defaults
from strata_cli.chat.conversation import Turn
from strata_cli.clients.registry import RunningServer, is_suspended, require_usable, running_servers, why_unusable
from strata_cli.clients.wire import LOAD_ROUTE, STATUS_ROUTE, TURN_ROUTE, dump_turn, load_event
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.planning.spec import ModelSpec
from strata_cli.sessions.responder import Replying

_LOOK_SECONDS = 0.25
_STATUS_SECONDS = 5
_SUSPENDED_SECONDS = 3
_SILENCE_SECONDS = 120  # a server that is at work on a reply sends a heartbeat every few seconds
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


def _connect(server: RunningServer, timeout: float | None) -> http.client.HTTPConnection:
    """The standard library's client, because its socket can be shut from another thread, and it uses no proxy."""
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)


def _why_silent(server: RunningServer) -> str:
    return why_unusable(server) or (
        f"The server at {server.url} has stopped answering.\n`strata status` shows whether it is still running."
    )


def fetch_status(server: RunningServer, *, brief: bool = False) -> Json:
    """`brief` leaves out the routing counts and the recent requests."""
    require_usable(server)
    try:
        with closing(_connect(server, _STATUS_SECONDS)) as link:
            link.request("GET", f"{STATUS_ROUTE}?brief" if brief else STATUS_ROUTE, headers=server.headers)
            response = link.getresponse()
            status: Json = json.load(response)
    except (*_NETWORK_ERRORS, ValueError):
        raise StrataError(_why_silent(server)) from None
    if response.status != 200:
        raise StrataError(f"The server at {server.url} would not give its status: HTTP {response.status}.")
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
        self._shown: tuple[str, Update] | None = None

    def show(self, name: str, share: float | None) -> None:
        if not self._shown or self._shown[0] != name:
            self.close()
            self._shown = name, self.enter_context(self._reporter.task(name, None if share is None else 1))
        self._shown[1](share or 0)

    def look(self, server: RunningServer) -> None:
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = time.monotonic()
        try:
            status = fetch_status(server, brief=True)
        except StrataError:
            self.show("Waiting for the server, which is not answering", None)
            return
        if status["state"] == "loading" and status["tasks"]:
            self.show(status["tasks"][0]["name"], status["tasks"][0]["share"])
        elif not server.starting and (status["awaiting_model"] or status["state"] != "running"):
            self.show("Waiting for the server", None)


def _post(
    server: RunningServer, link: http.client.HTTPConnection, route: str, body: bytes, reporter: Reporter
) -> tuple[socket.socket, http.client.HTTPResponse]:
    """Raises what the server refuses the request for. It answers only once it has the model loaded."""
    require_usable(server)
    with ExitStack() as on_failure:
        on_failure.callback(link.close)
        try:
            link.request("POST", route, body, server.headers)
            with LoadingWatch(reporter) as watch:
                while not select.select([link.sock], [], [], _LOOK_SECONDS)[0]:
                    require_usable(server)
                    watch.look(server)
            connection, response = link.sock, link.getresponse()
            refusal = json.load(response)["error"] if response.status != 200 else None
        except (*_NETWORK_ERRORS, ValueError):
            raise StrataError(_why_silent(server)) from None
        if refusal and refusal["code"] == "context_length_exceeded":
            raise ContextOverflowError(refusal["n_prompt_tokens"], refusal["n_ctx"])
        if refusal:
            raise RequestError(refusal["message"])
        on_failure.pop_all()
    return connection, response


def load_model(
    server: RunningServer, name: str, context: int | None = None, reporter: Reporter | None = None
) -> RunningServer:
    """Returns once the server has that pack loaded, with at least that context."""
    with closing(_connect(server, _SILENCE_SECONDS)) as link:
        body = json.dumps({"model": name, "context": context}).encode()
        _, response = _post(server, link, LOAD_ROUTE, body, reporter or Reporter())
        return replace(server, **json.load(response), starting=False)


class _RemoteReply:
    def __init__(self, server: RunningServer, turn: Turn, reporter: Reporter) -> None:
        self._server, self._cancelled, self._link = server, False, _connect(server, _SILENCE_SECONDS)
        body = dump_turn(server.model, replace(turn, streamed=True))
        self._socket, self._response = _post(server, self._link, TURN_ROUTE, body, reporter)

    def _hang_up_if_suspended(self, ended: threading.Event) -> None:
        """A suspended server's socket stays open. One that is soon resumed, as by `bg`, keeps its reply."""
        was_suspended = False
        while not ended.wait(_SUSPENDED_SECONDS):
            suspended = is_suspended(self._server)
            if suspended and was_suspended:
                self._hang_up()
            was_suspended = suspended

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __iter__(self) -> Iterator[Event]:
        ended = threading.Event()
        threading.Thread(target=self._hang_up_if_suspended, args=(ended,), daemon=True).start()
        with closing(self._link), suppress(*_NETWORK_ERRORS, ValueError), ExitStack() as cleanup:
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
        self._hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class RemoteResponder:
    """Each request names its pack, so the replies stay that pack's if another client has the server switch."""

    def __init__(self, server: RunningServer, sampling: Sampling) -> None:
        self._server, self._sampling = server, sampling
        self.name, self.context, self.sees_pictures = server.model, server.context, server.sees_pictures

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        return _RemoteReply(
            self._server, replace(turn, sampling=with_defaults(turn.sampling, self._sampling)), reporter
        )

    def close(self) -> None:
        """The server isn't this chat's to stop."""


def attach(spec: ModelSpec, reporter: Reporter) -> RemoteResponder | None:
    """To a server whose current model is this one, if there is one."""
    servers = [server for server in running_servers(starting=True) if server.model == spec.name]
    if not servers:
        return None
    server = next((each for each in servers if not why_unusable(each)), servers[0])
    require_usable(server)  # it still holds the memory, so a second copy of the model may not fit
    settings = "" if spec.options == EngineOptions() else " Its engine settings apply."
    reporter.notice(f"Using the server at {server.url}, which has this model.{settings}")
    ready = load_model(server, spec.name, None, reporter) if server.starting else server
    return RemoteResponder(ready, chosen_sampling(spec.options))
