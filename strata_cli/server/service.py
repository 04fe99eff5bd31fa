"""The bridge between the event loop and the engine, with the bound on the queue."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from strata_cli.base.progress import TaskProgress
from strata_cli.chat.chat_model import ChatModel
from strata_cli.engine.client import Engine
from strata_cli.engine.types.events import Event, Finish
from strata_cli.engine.types.request import Request
from strata_cli.server.activity import Readings
from strata_cli.server.errors import ApiError
from strata_cli.server.host import Host, Ticket
from strata_cli.server.metrics import Metrics

_QUEUE_IS_FULL = "The queue is full. Try again shortly, or raise the server's --queue."
_LOOK_SECONDS = 0.25  # between looks at whether a waiting client is still there


class Job:
    """The sequences of one HTTP request."""

    def __init__(self, api: str, count: int, engine: Engine, ticket: Ticket) -> None:
        self.api, self.engine, self.ticket = api, engine, ticket
        self.open = count  # sequences that the engine has not finished
        self.numbers: list[int] = []
        self.events: asyncio.Queue[tuple[int, list[Event]]] = asyncio.Queue()
        self.readings = Readings()


class Service:
    def __init__(self, host: Host, queue_limit: int) -> None:
        self.host = host
        self.metrics = Metrics()
        self._queue_limit = queue_limit
        self._jobs: set[Job] = set()

    def tasks(self) -> list[TaskProgress]:
        loading = self.host.reporter.current
        return [*([loading] if loading else []), *(task for job in self._jobs for task in job.readings.tasks.values())]

    def _room(self) -> int:
        """How many more sequences may run or wait."""
        record = self.host.records.get(self.host.name)
        return (record.info.plan.sequences if record else 1) + self._queue_limit - sum(job.open for job in self._jobs)

    @asynccontextmanager
    async def using(
        self, name: str, is_gone: Callable[[], Awaitable[bool]], context: int = 0
    ) -> AsyncIterator[ChatModel]:
        """The pack of that name, or else the current model. Nothing is loaded for a client that has left."""
        ticket = self.host.ask(self.host.pack_named(name), context)
        try:
            if not ticket.granted.done():
                await self._wait(ticket, is_gone)
            yield ticket.granted.result()
        finally:
            self.host.leave(ticket)

    async def _wait(self, ticket: Ticket, is_gone: Callable[[], Awaitable[bool]]) -> None:
        if self.host.waiting > self._room():
            raise ApiError(429, _QUEUE_IS_FULL)
        granted = asyncio.wrap_future(ticket.granted)
        try:
            while not (await asyncio.wait([granted], timeout=_LOOK_SECONDS))[0]:
                if await is_gone():
                    raise ClientDisconnect
            await granted
        finally:
            granted.cancel()

    async def start(self, api: str, model: ChatModel, requests: Sequence[Request]) -> Job:
        """Call it while `using` the model, which the job then holds until its sequences have finished."""
        if self.host.closing:
            raise ApiError(503, "The server is shutting down.")
        if self._room() <= 0:
            raise ApiError(429, _QUEUE_IS_FULL)
        job, loop = Job(api, len(requests), model.engine, self.host.share()), asyncio.get_running_loop()

        def sink(index: int, events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, job, index, events)

        self._jobs.add(job)
        try:
            job.numbers = await run_in_threadpool(model.engine.submit, requests, sink)
        except BaseException:
            self._end(job)
            raise
        if self.host.closing:
            self.cancel(job)
        return job

    def _deliver(self, job: Job, index: int, events: list[Event]) -> None:
        job.events.put_nowait((index, events))
        job.readings.note(index, events)
        if isinstance(events[-1], Finish):
            job.open -= 1
            if not job.open:
                self._end(job)
            self.metrics.finished(job.api, events[-1])

    def _end(self, job: Job) -> None:
        self._jobs.discard(job)
        self.host.leave(job.ticket)

    def cancel(self, job: Job) -> None:
        if job.open:
            job.engine.cancel(*job.numbers)
