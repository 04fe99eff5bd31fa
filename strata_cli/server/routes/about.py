"""The routes that describe the server. None waits on the engine for long, and none wakes an unloaded model."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from strata_cli.base.code_digest import running_code
from strata_cli.base.json_values import Json
from strata_cli.base.progress import TaskProgress
from strata_cli.clients.wire import model_changes
from strata_cli.engine.types.messages import Status
from strata_cli.server.accounts import OWNER
from strata_cli.server.metrics import may_see
from strata_cli.server.request_queue import OpenRequest, Stage
from strata_cli.server.service import Service, open_request

_STATES = ("running", "loading", "stalled", "stopped", "unloading", "unloaded")
_UNHEALTHY = ("loading", "stalled")  # in the others a request is answered, if need be by loading the model again
_HEALTH_SECONDS = 0.25
_SHARED_STATUS = ("running", "waiting", "resident_bytes", "tokens_written")  # the rest would show what was cached
_MOST_LISTED = 100  # open requests


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _describe_open(request: OpenRequest) -> Json:
    facts = {name: getattr(request, name) for name in ("api", "model", "stage", "prompt_tokens")}
    return {**facts, "seconds": time.perf_counter() - request.arrived_at}


class About:
    def __init__(self, service: Service) -> None:
        self._service, self._host = service, service.host
        self._questions: dict[bool, asyncio.Future[Status | None]] = {}
        self._asking = ThreadPoolExecutor(2, "strata-status")

    async def root(self, _: Request) -> Response:
        """Ollama's clients look here to see whether the server is up."""
        return PlainTextResponse("Strata is running\n")

    def _engine_status(self, *, with_routing: bool = False) -> asyncio.Future[Status | None]:
        """Callers share one question, and it isn't asked in a pool that waiting requests can fill."""

        def ask() -> Status | None:
            model = self._host.model
            return model.engine.status(with_routing=with_routing) if model else None

        if with_routing not in self._questions or self._questions[with_routing].done():
            self._questions[with_routing] = asyncio.get_running_loop().run_in_executor(self._asking, ask)
        return asyncio.shield(self._questions[with_routing])

    async def health(self, _: Request) -> Response:
        # Asking is what finds out that an idle engine has hung, or that a stalled one has come back.
        await asyncio.wait([self._engine_status()], timeout=_HEALTH_SECONDS)
        state = self._host.state
        if self._host.closing:
            return JSONResponse({"status": "stopping", "engine": state}, 503)
        if state in _UNHEALTHY:
            return JSONResponse({"status": state, "engine": state}, 503)
        return JSONResponse({"status": "ok", "engine": state})

    def _host_metrics(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("strata_engine_state", "1 for the present state", labels=["state"])
        now, queue = self._host.state, self._service.queue
        for state in _STATES:
            states.add_metric([state], 1 if state == now else 0)
        yield states
        yield GaugeMetricFamily("strata_requests_awaiting_model", "Requests that wait for a load", self._host.waiting)
        yield GaugeMetricFamily("strata_requests_open", "Requests taken on and not yet answered", len(queue.requests()))
        yield GaugeMetricFamily("strata_queue_estimated_bytes", "Memory that open requests hold", queue.held_bytes)
        yield CounterMetricFamily("strata_model_loads", "Times that a model was loaded", self._host.loads)

    async def metrics(self, request: Request) -> Response:
        status, viewer = await self._engine_status(), open_request(request).account
        families = [*self._service.metrics.families(status, self._host.restarts, viewer), *self._host_metrics()]
        return Response(generate_latest(_Collected(families)), media_type="text/plain; version=0.0.4")

    def _tasks(self, viewer: str) -> Iterator[TaskProgress]:
        if loading := self._host.reporter.current:
            yield loading
        for job in self._service.jobs:
            if may_see(viewer, job.request.account):
                yield from job.readings.tasks.values()

    def _requests(self, viewer: str) -> Json:
        """The open ones, with those that run first; then the latest replies and refusals."""
        metrics = self._service.metrics
        visible = [each for each in self._service.queue.requests() if may_see(viewer, each.account)]
        visible.sort(key=lambda each: each.stage is not Stage.RUNNING)
        return {
            "open": list(map(_describe_open, visible[:_MOST_LISTED])),
            "open_count": len(visible),
            "recent": metrics.recent_replies(viewer),
            "refused": metrics.recent_refusals(viewer),
        }

    async def status(self, request: Request) -> Response:
        brief, viewer, host = "brief" in request.query_params, open_request(request).account, self._host
        status, record = await self._engine_status(with_routing=not brief), host.records.get(host.name)
        engine = vars(status) if status else None
        if engine and viewer != OWNER:
            engine = {name: engine[name] for name in _SHARED_STATUS}
        tasks = [
            {"name": t.description, "share": t.total and t.share, "text": t.describe()} for t in self._tasks(viewer)
        ]
        return JSONResponse(
            {
                "model": host.name,
                "state": host.state,
                "source": running_code().source,
                "tasks": tasks,
                "awaiting_model": host.waiting,
                "engine": engine,
                "plan": record and to_jsonable_python(record.info.plan),
                "model_changes": model_changes(record.spec.options) if record else {},
                "totals": self._service.metrics.totals(viewer),
                **({} if brief else self._requests(viewer)),
            }
        )
