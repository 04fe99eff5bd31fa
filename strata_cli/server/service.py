"""Takes a request through its stages: the bridge between the event loop and the engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from strata_cli.base.errors import StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.engine.client import Engine
from strata_cli.engine.types.events import Event, Finish, Started
from strata_cli.engine.types.request import Request as EngineRequest
from strata_cli.planning.layout import Part
from strata_cli.server.activity import Readings
from strata_cli.server.encoders import Encoders
from strata_cli.server.errors import ApiError, refusing_failures
from strata_cli.server.guards import Body, parse_body, receive_body
from strata_cli.server.host import Host, ModelRecord, Ticket
from strata_cli.server.lanes import Lanes
from strata_cli.server.metrics import Metrics
from strata_cli.server.request_queue import OpenRequest, RequestQueue, Stage

Result = TypeVar("Result")

_EVENTS_AT_ONCE = 64  # that a reply's task writes out before it lets other tasks run


async def wait_for_disconnect(receive: Receive) -> None:
    """Call it once the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_client_leaves(request: Request, work: Awaitable[Result]) -> Result:
    working, watching = asyncio.ensure_future(work), asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def open_request(request: Request) -> OpenRequest:
    opened: OpenRequest = request.state.opened
    return opened


class Job:
    """The sequences of one HTTP request, from when they go to the engine."""

    def __init__(self, request: OpenRequest, engine: Engine, ticket: Ticket) -> None:
        self.request, self.engine, self.ticket = request, engine, ticket
        self.numbers: list[int] = []
        self.submitted_at = time.perf_counter()
        self.events: asyncio.Queue[tuple[int, list[Event]]] = asyncio.Queue()
        self.readings = Readings()


class Service:
    def __init__(self, host: Host, options: ServerOptions) -> None:
        self.host = host
        self.encoders = Encoders(options, host.source.options, self._room_for_encoders, lambda: bool(self.jobs))
        self.metrics = Metrics()
        self.queue = RequestQueue(options.queue)
        self.jobs: set[Job] = set()
        self._lanes = Lanes()

    def _room_for_encoders(self) -> int:
        """What the current chat model's plan leaves, even while that model is unloaded: it will come back."""
        plan = self.host.records[self.host.name].info.plan
        return max(plan.spare_ram, 0) + plan.size(Part.ENCODERS)

    def _check_length(self, opened: OpenRequest) -> None:
        record = self.host.records.get(self.host.name)
        self.queue.check_length(opened, record.info.plan.sequences if record else 1)

    async def read(self, request: Request, shape: type[Body], *, generates: bool = False) -> Body:
        """A request for which the queue has no room is refused before its body is kept."""
        opened = open_request(request)

        def make_room(body_bytes: int) -> None:
            if generates and not opened.sequences:
                self._check_length(opened)
                opened.sequences = 1
            opened.body_bytes = body_bytes
            self.queue.hold(opened)

        data = await receive_body(request, make_room)
        return await self.work(request, partial(parse_body, data, shape))

    async def work(self, request: Request, work: Callable[[], Result]) -> Result:
        """Runs it on a thread, and stops it if the client leaves."""
        return await unless_client_leaves(request, self._lanes.run(open_request(request).body_bytes, work))

    async def resolve(self, name: str) -> str | None:
        """The pack that a request's name for a model means, or None for the current one."""
        return await asyncio.to_thread(self.host.resolve, name)

    async def require(self, name: str) -> str:
        """As `resolve`, where no other model may stand in."""
        if not (pack := await self.resolve(name)):
            raise ApiError.no_such_pack(name)
        return pack

    def unload(self, pack: str) -> None:
        """Whatever its role, once its requests have been answered."""
        self.host.dismiss(pack)
        self.encoders.unload(pack)

    async def current_record(self, request: Request) -> ModelRecord:
        """It waits only while the first model is still loading."""
        if not self.host.records:
            async with self.using(request, None):
                pass
        return self.host.records[self.host.name]

    def _refuse_an_encoder(self, name: str) -> None:
        """A ticket for one would keep new replies waiting until the running ones had ended, and then be refused."""
        try:
            pack = self.host.source.pack(name)
        except StrataError:  # the load says what is wrong with it
            return
        if pack.manifest.role != "chat":
            with refusing_failures():
                pack.shards("chat")  # which raises, and names the pack's role

    @asynccontextmanager
    async def using(self, request: Request, pack: str | None, context: int = 0) -> AsyncIterator[ChatModel]:
        """Nothing is loaded for a client that has left."""
        if pack and pack != self.host.name:
            await asyncio.to_thread(self._refuse_an_encoder, pack)
        opened, ticket = open_request(request), self.host.ask(pack, context)
        try:
            if not ticket.granted.done():
                self._check_length(opened)
                opened.stage, opened.model, opened.sequences = Stage.AWAITING_MODEL, pack or "", 1
                self.queue.hold(opened)
                await unless_client_leaves(request, asyncio.wrap_future(ticket.granted))
            model = ticket.granted.result()
            opened.stage, opened.model = Stage.PREPARING, model.name
            yield model
        finally:
            self.host.leave(ticket)

    async def start(self, request: Request, model: ChatModel, sequences: Sequence[EngineRequest]) -> Job:
        """Call it while `using` the model, which the job then holds until its sequences have finished."""
        if self.host.closing:
            raise ApiError(503, "The server is shutting down.")
        opened = open_request(request)
        self._check_length(opened)
        prompts = {id(each.prompt): len(each.prompt) for each in sequences}  # the choices of a prompt share it
        opened.stage, opened.sequences, opened.prompt_tokens = Stage.QUEUED, len(sequences), sum(prompts.values())
        self.queue.hold(opened)
        job, loop = Job(opened, model.engine, self.host.share()), asyncio.get_running_loop()

        def sink(index: int, events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, job, index, events)

        def submit() -> None:
            # The account is always the server's to say, whatever the client sent.
            scoped = [replace(s, cache_scope=replace(s.cache_scope, account=opened.account)) for s in sequences]
            job.numbers = model.engine.submit(scoped, sink)
            job.submitted_at = time.perf_counter()  # after any wait for the engine to start again

        self.jobs.add(job)
        try:
            await run_in_threadpool(submit)
        except BaseException:
            self._end(job)
            raise
        if self.host.closing:
            self.cancel(job)
        return job

    def _deliver(self, job: Job, index: int, events: list[Event]) -> None:
        opened = job.request
        for start in range(0, len(events), _EVENTS_AT_ONCE):
            job.events.put_nowait((index, events[start : start + _EVENTS_AT_ONCE]))
        job.readings.note(index, events)
        if isinstance(events[0], Started):
            opened.stage = Stage.RUNNING
        if isinstance(finish := events[-1], Finish):
            opened.sequences -= 1
            if not opened.sequences:
                opened.stage = Stage.SENDING
                self._end(job)
            self.metrics.finished(opened, finish, job.submitted_at - opened.arrived_at + finish.queue_seconds)

    def _end(self, job: Job) -> None:
        self.jobs.discard(job)
        self.host.leave(job.ticket)

    def cancel(self, job: Job) -> None:
        if job.request.sequences:
            job.engine.cancel(*job.numbers)
