"""The routes that describe the server. None waits on the engine for long, and none wakes an unloaded model."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import strata_cli
from strata_cli.base.json_values import Json
from strata_cli.base.text import encodable
from strata_cli.engine.types.messages import Status
from strata_cli.server.errors import ApiError
from strata_cli.server.host import ModelRecord
from strata_cli.server.service import Service

_STATES = ("running", "loading", "stalled", "stopped", "unloading", "unloaded")
_UNHEALTHY = ("loading", "stalled")  # in the others a request is answered, if need be by loading the model again
_HEALTH_SECONDS = 0.25
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")


class About:
    def __init__(self, service: Service) -> None:
        self._service, self._host = service, service.host
        self._started = int(time.time())
        self._questions: dict[bool, asyncio.Future[Status | None]] = {}

    async def _record(self, request: Request) -> ModelRecord:
        """The current model's. It only waits while the first is still loading."""
        if not self._host.records:
            async with self._service.using("", request.is_disconnected):
                pass
        return self._host.records[self._host.name]

    async def tokenizer_info(self, request: Request) -> Response:
        info = (await self._record(request)).info
        return JSONResponse({"eos_token": info.eos_text, "bos_token": info.bos_text or None, "pad_token": None})

    def _entry(self, name: str) -> Json:
        """In both OpenAI's shape and Anthropic's. A pack's context is settled when it is loaded."""
        when, record = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)), self._host.records.get(name)
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "strata"}
        anthropic = {"type": "model", "display_name": name, "created_at": when}
        return {**openai, **anthropic, **({"max_model_len": record.info.plan.context} if record else {})}

    async def models(self, request: Request) -> Response:
        current = await self._record(request)
        if request.path_params:
            return JSONResponse(self._entry(self._host.pack_named(request.path_params["name"]) or current.name))
        names = self._host.names()
        ends = {"first_id": names[0], "last_id": names[-1], "has_more": False}
        return JSONResponse({"object": "list", "data": list(map(self._entry, names)), **ends})

    async def _named_record(self, request: Request) -> ModelRecord:
        """As llama.cpp's router does, it loads a pack that it knows nothing of, unless told not to."""
        name = self._host.pack_named(request.query_params.get("model", ""))
        if not name:
            return await self._record(request)
        if name not in self._host.records:
            if request.query_params.get("autoload", "").lower() in ("false", "0"):
                raise ApiError(400, f"The model {name} is not loaded. Leave out autoload=false to load it.")
            async with self._service.using(name, request.is_disconnected):
                pass
        return self._host.records[name]

    async def props(self, request: Request) -> Response:
        """In llama-server's shape."""
        record = await self._named_record(request)
        sampling = {name: getattr(record.spec.sampling, name) for name in _SAMPLING}
        return JSONResponse(
            {
                "default_generation_settings": {
                    "n_ctx": record.info.plan.context,
                    "params": {**sampling, "seed": -1, "n_predict": -1, "max_tokens": -1},
                },
                "total_slots": record.info.plan.sequences,
                "model_alias": record.name,
                "model_path": encodable(str(record.spec.shards.paths[0])),
                "modalities": {"vision": record.info.sees_pictures, "video": False, "audio": False},
                "chat_template": record.template,
                "bos_token": record.info.bos_text,
                "eos_token": record.info.eos_text,
                "build_info": f"strata-{strata_cli.__version__}",
                "is_sleeping": record.name != self._host.name or not self._host.model,
                "endpoint_slots": False,
                "endpoint_props": False,
                "endpoint_metrics": True,
            }
        )

    def _engine_status(self, *, with_routing: bool = False) -> asyncio.Future[Status | None]:
        """Callers share one question, and it isn't asked in Starlette's pool, which waiting requests can fill."""

        def ask() -> Status | None:
            model = self._host.model
            return model.engine.status(with_routing=with_routing) if model else None

        if with_routing not in self._questions or self._questions[with_routing].done():
            self._questions[with_routing] = asyncio.get_running_loop().run_in_executor(None, ask)
        return asyncio.shield(self._questions[with_routing])

    async def health(self, _: Request) -> Response:
        # Asking is what finds out that an idle engine has hung, or that a stalled one has come back.
        await asyncio.wait([self._engine_status()], timeout=_HEALTH_SECONDS)
        state = self._host.state
        status = "stopping" if self._host.closing else state if state in _UNHEALTHY else "ok"
        return JSONResponse({"status": status, "engine": state}, 200 if status == "ok" else 503)

    def collect(self) -> Iterator[Metric]:
        """The host's part of the metrics."""
        states, now = (
            GaugeMetricFamily("strata_engine_state", "1 for the present state", labels=["state"]),
            self._host.state,
        )
        for state in _STATES:
            states.add_metric([state], state == now)
        yield states
        yield GaugeMetricFamily("strata_requests_awaiting_model", "Requests that wait for a load", self._host.waiting)
        yield CounterMetricFamily("strata_model_loads", "Times that a model was loaded", self._host.loads)

    async def metrics(self, _: Request) -> Response:
        text = self._service.metrics.render(await self._engine_status(), self._host.restarts) + generate_latest(self)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def status(self, request: Request) -> Response:
        brief = "brief" in request.query_params
        status, host, metrics = await self._engine_status(with_routing=not brief), self._host, self._service.metrics
        record = host.records.get(host.name)
        tasks = [
            {"name": t.description, "share": t.total and t.share, "text": t.describe()} for t in self._service.tasks()
        ]
        return JSONResponse(
            {
                "model": host.name,
                "state": host.state,
                "tasks": tasks,
                "awaiting_model": host.waiting,
                "engine": status and vars(status),
                "plan": record and to_jsonable_python(record.info.plan),
                "totals": metrics.totals,
                "recent": [] if brief else list(metrics.recent),
            }
        )
