"""The bridge between the event loop and the engine, with the bound on the queue."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from starlette.concurrency import run_in_threadpool

from strata_cli.chat.chat_model import ChatModel
from strata_cli.engine.types.events import Event, Finish
from strata_cli.engine.types.request import Request
from strata_cli.server.errors import ApiError
from strata_cli.server.ledger import Ledger


class Job:
    """The sequences of one HTTP request."""

    def __init__(self, api: str, count: int) -> None:
        self.api = api
        self.open = count  # sequences that the engine has not finished
        self.numbers: list[int] = []
        self.events: asyncio.Queue[tuple[int, list[Event]]] = asyncio.Queue()


class Service:
    def __init__(self, model: ChatModel, queue_limit: int) -> None:
        self.model = model
        self.ledger = Ledger()
        self.closing = False
        self._limit = model.engine.spec.options.parallel + queue_limit
        self._jobs: set[Job] = set()

    async def start(self, api: str, requests: Sequence[Request]) -> Job:
        if self.closing:
            raise ApiError(503, "The server is shutting down.")
        if sum(job.open for job in self._jobs) >= self._limit:
            raise ApiError(429, "The queue is full. Try again shortly, or raise the server's --queue.")
        job, loop = Job(api, len(requests)), asyncio.get_running_loop()

        def sink(index: int, events: list[Event]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, job, index, events)

        self._jobs.add(job)
        try:
            job.numbers = await run_in_threadpool(self.model.engine.submit, requests, sink)
        except BaseException:
            self._jobs.discard(job)
            raise
        if self.closing:
            self.cancel(job)
        return job

    def _deliver(self, job: Job, index: int, events: list[Event]) -> None:
        job.events.put_nowait((index, events))
        if isinstance(events[-1], Finish):
            self.ledger.finished(job.api, events[-1])
            job.open -= 1
            if not job.open:
                self._jobs.discard(job)

    def cancel(self, job: Job) -> None:
        if job.open:
            self.model.engine.cancel(*job.numbers)

    def shut_down(self) -> None:
        """Closing the engine ends every open reply at once, even in the middle of a long step."""
        self.closing = True
        self.model.close()
