"""Sends a job's events to the client, streamed or whole, and stops the job if the client goes away."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from strata_cli.base.json_values import Json
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.types.events import Event, Finish
from strata_cli.server.errors import ApiError
from strata_cli.server.service import Job, Service, wait_for_disconnect

HEARTBEAT_SECONDS = 5
_MOST_EVENTS_ON_THE_LOOP = 1000  # a whole reply of more is put together on a thread


def frame(data: Json, *, named: bool = False) -> str:
    # ASCII only: some clients split lines at Unicode's separators too.
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Writer(ABC):
    """Translates events into one API's words. It decides nothing about how a reply ends."""

    stream_type = "text/event-stream"

    @property
    def stream_headers(self) -> dict[str, str]:
        return {"content-type": self.stream_type, "cache-control": "no-cache", "x-accel-buffering": "no"}

    def error_body(self, error: ApiError) -> Json:
        return error.for_openai()

    def opening(self) -> Iterable[str]:
        return self.heartbeat()

    def heartbeat(self) -> Iterable[str]:
        return [": waiting\n\n"]

    @abstractmethod
    def frames(self, index: int, events: list[Event]) -> Iterable[str]: ...

    def closing(self, replies: list[CollectedReply]) -> Iterable[str]:
        return ()

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[str]: ...

    @abstractmethod
    def whole(self, replies: list[CollectedReply]) -> Json | list[Json]: ...


class Exchange(Response):
    def __init__(self, service: Service, job: Job, writer: Writer, *, streamed: bool) -> None:
        self._service, self._job, self._writer, self._streamed = service, job, writer, streamed
        self._replies = [CollectedReply() for _ in job.numbers]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._stream(send) if self._streamed else self._whole(scope, receive, send))
        watching = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            watching.cancel()
            self._service.cancel(self._job)

    async def _next_events(self) -> tuple[int, list[Event]]:
        if not self._job.events.empty():
            await asyncio.sleep(0)  # taking from a backlog never waits, and would keep the event loop to itself
        return await self._job.events.get()

    def _take(self, index: int, events: list[Event]) -> ApiError | None:
        self._replies[index].add(events)
        return ApiError.of_finish(events[-1]) if isinstance(events[-1], Finish) else None

    def _is_open(self) -> bool:
        return any(reply.finish is None for reply in self._replies)

    def _whole_response(self) -> JSONResponse:
        return JSONResponse(self._writer.whole(self._replies))

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None
        while self._is_open() and not error:
            error = self._take(*await self._next_events())
        if error:
            response = error.response(self._writer.error_body(error))
        elif sum(len(reply.events) for reply in self._replies) > _MOST_EVENTS_ON_THE_LOOP:
            response = await run_in_threadpool(self._whole_response)
        else:
            response = self._whole_response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        loop, writer, error = asyncio.get_running_loop(), self._writer, None
        due = 0.0

        async def write(frames: Iterable[str], *, more: bool = True) -> None:
            nonlocal due
            if (body := "".join(frames).encode()) or not more:
                await send({"type": "http.response.body", "body": body, "more_body": more})
                due = loop.time() + HEARTBEAT_SECONDS

        headers = [(name.encode(), value.encode()) for name, value in writer.stream_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(writer.opening())
        while self._is_open() and not error:
            try:
                async with asyncio.timeout_at(due):
                    index, events = await self._next_events()
            except TimeoutError:
                await write(writer.heartbeat())
                continue
            error = self._take(index, events)
            await write(writer.frames(index, events[:-1] if error else events))
        await write(writer.failure(error) if error else writer.closing(self._replies), more=False)
