"""Talks to a running Strata server, so that a chat needn't load a second copy of its model."""

import base64
import http.client
import json
import re
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Self
from urllib.parse import urlsplit

from strata_cli.base.errors import ContextOverflowError, RequestError, StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Json, Turn
from strata_cli.chat.responder import Replying
from strata_cli.engine.types.events import Event, Finish, FinishReason, Progress, Reasoning, Started, Text
from strata_cli.planning.spec import ModelSpec
from strata_cli.server.registry import RunningServer, running_servers

STATUS_ROUTE = "/_strata/status"  # private: it serves `strata monitor`, and changes with it
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


def _connect(server: RunningServer, timeout: float | None) -> http.client.HTTPConnection:
    """The standard library's client, because its socket can be shut from another thread, and it uses no proxy."""
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)


def _gone(server: RunningServer) -> str:
    return f"The server at {server.url} has stopped answering."


def fetch_status(server: RunningServer) -> Json:
    try:
        with closing(_connect(server, 5)) as link:
            link.request("GET", STATUS_ROUTE, headers=server.headers)
            status: Json = json.load(link.getresponse())
            status["totals"]
    except (*_NETWORK_ERRORS, ValueError, KeyError):
        raise StrataError(_gone(server)) from None
    return status


def _part(part: str | Picture) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": "data:image/*;base64," + base64.b64encode(part.data).decode()}}


def _body(turn: Turn) -> Json:
    return {
        "messages": [
            {"role": m.role, "content": list(map(_part, m.parts)), "reasoning_content": m.reasoning}
            for m in turn.messages
        ],
        "continue_final_message": turn.continues,
        "reasoning_effort": turn.effort,
        "max_tokens": turn.max_tokens,
        "stop": list(turn.stops),
        "stream": True,
        "return_progress": True,
        **asdict(turn.sampling),
    }


def _finish(timings: Json) -> Finish:
    return Finish(
        FinishReason(timings["finish_cause"]),
        prompt_tokens=timings["prompt_n"] + timings["cache_n"],
        cached_tokens=timings["cache_n"],
        output_tokens=timings["predicted_n"],
        prompt_seconds=timings["prompt_ms"] / 1000,
        output_seconds=timings["predicted_ms"] / 1000,
        expert_hit_rate=timings["expert_hit_rate"],
    )


class _RemoteReply:
    def __init__(self, server: RunningServer, turn: Turn) -> None:
        self._server, self._cancelled, self._started = server, False, False
        self._link = _connect(server, None)
        try:
            self._link.request("POST", "/v1/chat/completions", json.dumps(_body(turn)), server.headers)
            self._socket, self._response = self._link.sock, self._link.getresponse()
            refusal = json.load(self._response)["error"]["message"] if self._response.status != 200 else None
        except (*_NETWORK_ERRORS, ValueError):
            self._link.close()
            raise StrataError(f"{_gone(server)}\nStart it again, or open the model afresh.") from None
        if refusal:
            self._link.close()
            sizes = re.search(r"maximum context length is (\d+) tokens.* has (\d+) tokens", refusal)
            raise ContextOverflowError(int(sizes[2]), int(sizes[1])) if sizes else RequestError(refusal)

    def _events(self, chunk: Json) -> Iterator[Event]:
        if "error" in chunk:
            yield Finish(FinishReason.FAILED, chunk["error"]["message"])
            return
        if progress := chunk.get("prompt_progress"):
            done, total = progress["processed"], progress["total"]
            yield Progress(done, total) if self._started else Started(total, done)
            self._started = True
        delta = chunk["choices"][0]["delta"]
        if text := delta.get("reasoning_content"):
            yield Reasoning(text)
        if text := delta.get("content"):
            yield Text(text)
        if "timings" in chunk:
            yield _finish(chunk["timings"])

    def __iter__(self) -> Iterator[Event]:
        with closing(self._link), suppress(*_NETWORK_ERRORS, ValueError):
            for line in self._response:
                for event in self._events(json.loads(line[5:])) if line.startswith(b"data: {") else ():
                    yield event
                    if isinstance(event, Finish):
                        return
        yield Finish(FinishReason.CANCELLED) if self._cancelled else Finish(FinishReason.FAILED, _gone(self._server))

    def cancel(self) -> None:
        self._cancelled = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class RemoteResponder:
    def __init__(self, server: RunningServer) -> None:
        self._server = server
        self.name, self.context, self.sees_pictures = server.model, server.context, server.sees_pictures

    def reply(self, turn: Turn) -> Replying:
        return _RemoteReply(self._server, turn)

    def close(self) -> None:
        """The server isn't this chat's to stop."""


def attach(spec: ModelSpec, reporter: Reporter) -> RemoteResponder | None:
    """To a server that is running this model, if there is one."""
    server = next((server for server in running_servers() if server.model == spec.name), None)
    if not server:
        return None
    settings = "" if spec.options == EngineOptions() else " Its engine settings apply."
    reporter.notice(f"Using the server at {server.url}, which has this model loaded.{settings}")
    return RemoteResponder(server)
