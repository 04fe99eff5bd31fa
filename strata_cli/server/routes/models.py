"""The routes that list, describe, load and unload models, as OpenAI, Anthropic and llama-server have them."""

import asyncio
import time
from functools import partial

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import strata_cli
from strata_cli.base.json_values import Json
from strata_cli.base.text import encodable
from strata_cli.server.apis.field_types import Lenient
from strata_cli.server.errors import ApiError, refusing_failures
from strata_cli.server.guards import is_from_browser
from strata_cli.server.host import ModelRecord
from strata_cli.server.service import Service

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
# Strata makes up for whatever a template can't show, so every model has these.
_TEMPLATE_CAPS = ("tools", "tool_calls", "parallel_tool_calls", "system_role", "string_content", "typed_content")
_LOAD_WAIT_SECONDS = 5  # llama-server's clients give its load route little time, and then read the list


class _Named(Lenient):
    model: str


class _Load(Lenient):
    model: str = ""
    context: int = Field(0, ge=0, le=2**24)


class Models:
    def __init__(self, service: Service) -> None:
        self._service, self._host = service, service.host
        self._started = int(time.time())
        self._loads: dict[str, asyncio.Task[None]] = {}

    def _status(self, name: str) -> Json:
        if name in self._service.encoders.running():
            return {"value": "loaded"}
        is_loading = name in self._loads and not self._loads[name].done()
        state = "loading" if is_loading else self._host.state_of(name)
        return (
            {"value": state, "failed": True} if state == "unloaded" and name in self._host.failed else {"value": state}
        )

    def _entry(self, name: str) -> Json:
        """In the shapes of all three. A pack's context is settled when it is loaded."""
        when, record = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)), self._host.records.get(name)
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "strata"}
        anthropic = {"type": "model", "display_name": name, "created_at": when}
        entry = {**openai, **anthropic, "status": self._status(name)}
        if record:
            context, trained = record.info.plan.context, record.spec.shape.trained_context
            entry |= {"max_model_len": context, "meta": {"n_ctx": context, "n_ctx_train": trained}}
        return entry

    async def listing(self, request: Request) -> Response:
        current = await self._service.current_record(request)
        if request.path_params.get("name"):
            return JSONResponse(self._entry(await self._service.resolve(request.path_params["name"]) or current.name))
        names = await asyncio.to_thread(self._host.names)
        first, last = (names[0], names[-1]) if names else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": False}
        return JSONResponse({"object": "list", "data": list(map(self._entry, names)), **ends})

    async def _load(self, name: str) -> None:
        with refusing_failures():
            pack = await asyncio.to_thread(self._host.source.pack, name)
        if (role := pack.manifest.role) != "chat":
            async with self._service.encoders.using(pack, role) as encoder:
                await encoder.start()
            return
        ticket = self._host.ask(name)
        try:
            await asyncio.wrap_future(ticket.granted)
        finally:
            self._host.leave(ticket)

    def _note_outcome(self, name: str, load: asyncio.Task[None]) -> None:
        if not load.cancelled():
            (self._host.failed.add if load.exception() else self._host.failed.discard)(name)

    async def load(self, request: Request) -> Response:
        """A load that takes long goes on after the reply."""
        name = await self._service.require((await self._service.read(request, _Named)).model)
        await self._service.current_record(request)
        if name not in self._loads or self._loads[name].done():
            self._loads[name] = asyncio.create_task(self._load(name))
            self._loads[name].add_done_callback(partial(self._note_outcome, name))
        for load in (await asyncio.wait([self._loads[name]], timeout=_LOAD_WAIT_SECONDS))[0]:
            load.result()
        return JSONResponse({"success": True})

    async def unload(self, request: Request) -> Response:
        self._service.unload(await self._service.require((await self._service.read(request, _Named)).model))
        return JSONResponse({"success": True})

    async def load_with_context(self, request: Request) -> Response:
        """For Strata's own commands. It answers once the model is loaded."""
        body = await self._service.read(request, _Load)
        async with self._service.using(request, await self._service.require(body.model), body.context) as model:
            info = model.engine.info
        facts = {"context": info.plan.context, "parallel": info.plan.sequences, "sees_pictures": info.sees_pictures}
        return JSONResponse({"model": model.name, **facts})

    async def _named_record(self, request: Request) -> ModelRecord:
        """As llama.cpp's router does, it loads a pack that it knows nothing of, unless told not to."""
        name = await self._service.resolve(request.query_params.get("model", ""))
        if not name:
            return await self._service.current_record(request)
        if name not in self._host.records:
            if request.query_params.get("autoload", "").lower() in ("false", "0"):
                raise ApiError(400, f"The model {name} is not loaded. Leave out autoload=false to load it.")
            if is_from_browser(request.headers):
                raise ApiError(400, f"The model {name} is not loaded, and a web page's GET loads none. POST a request.")
            async with self._service.using(request, name):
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
                "chat_template_caps": {f"supports_{cap}": True for cap in _TEMPLATE_CAPS},
                "bos_token": record.info.bos_text,
                "eos_token": record.info.eos_text,
                "build_info": f"strata-{strata_cli.__version__}",
                "is_sleeping": record.name != self._host.name or not self._host.model,
                "endpoint_slots": False,
                "endpoint_props": False,
                "endpoint_metrics": True,
            }
        )
