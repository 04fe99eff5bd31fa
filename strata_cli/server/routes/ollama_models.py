"""Ollama's routes that list and describe models. They read headers, and load and download nothing."""

import asyncio
import hashlib
import math
import time
from contextlib import suppress
from functools import lru_cache

from gguf import LlamaFileType
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import template_source
from strata_cli.chat.formats.detection import format_of
from strata_cli.chat.prompt.template import Template
from strata_cli.packs.manifest import MANIFEST_NAME, Pack
from strata_cli.packs.names import UnavailableModelError
from strata_cli.packs.roles import role_of
from strata_cli.packs.shards import ShardSet, open_shards
from strata_cli.packs.tool_names import Tool, split_tool
from strata_cli.planning.encoder_spec import encoder_spec
from strata_cli.planning.file_stamps import FileStamp, stamp_of
from strata_cli.planning.layout import DISK, RAM
from strata_cli.planning.plan import make_plan
from strata_cli.server.apis.field_types import Lenient, spelled
from strata_cli.server.apis.ollama import timestamp
from strata_cli.server.errors import ApiError, refusing_failures
from strata_cli.server.host import ModelRecord
from strata_cli.server.service import Service

API_VERSION = "0.12.11"  # the release of Ollama whose API this is. Clients turn features on by it.

_NEVER = 100 * 365 * 86_400  # seconds
_QUANTS = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}


class _Named(Lenient):
    model: str = spelled("model", "name", default="")


def _parameter_count(shards: ShardSet) -> int:
    return sum(math.prod(tensor.shape) for tensor in shards.tensors)


@lru_cache(maxsize=256)
def _details(stamp: FileStamp) -> Json:
    shards = open_shards(stamp.path)
    family, weights = shards.header.architecture, _parameter_count(shards)
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.0f}M",
        "quantization_level": _QUANTS.get(shards.header.number("general.file_type", -1), "unknown"),
    }


def _entry(pack: Pack) -> Json:
    manifest = pack.folder / MANIFEST_NAME
    return {
        "modified_at": timestamp(manifest.stat().st_mtime),
        "size": pack.size,
        "digest": hashlib.sha256(pack.name.encode() + manifest.read_bytes()).hexdigest(),
        "details": _details(stamp_of(pack.paths("model")[0])),
    }


def _is_plain(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) or isinstance(value, str)


class OllamaModels:
    def __init__(self, service: Service) -> None:
        self._service, self._host = service, service.host

    def _listed_name(self, pack: Pack) -> str:
        """A model of Ollama's keeps the name that clients have saved, unless that means another pack."""
        tool, name = split_tool(pack.manifest.source)
        with suppress(UnavailableModelError):
            if tool is Tool.OLLAMA and self._host.source.resolve(name) == pack.name:
                return name
        return f"{pack.name}:latest"

    def _entries(self, names: list[str]) -> dict[str, Json]:
        """A pack whose files are gone or damaged can't be chosen, and is left out."""
        entries = {}
        for name in names:
            with suppress(StrataError, OSError):
                pack = self._host.source.pack(name)
                listed = self._listed_name(pack)
                entries[name] = {"name": listed, "model": listed, **_entry(pack)}
        return entries

    async def version(self, _: Request) -> Response:
        return JSONResponse({"version": API_VERSION})

    async def tags(self, _: Request) -> Response:
        entries = await asyncio.to_thread(lambda: self._entries(self._host.names()))
        return JSONResponse({"models": list(entries.values())})

    def _in_memory(self) -> dict[str, Json]:
        host, running = self._host, {}
        if host.state_of(name := host.name) == "loaded":
            plan = host.records[name].info.plan
            vram = sum(plan.total(place) for place in plan.places.keys() - {RAM, DISK})
            expires_at = timestamp(time.time() + (host.seconds_until_idle or _NEVER))
            sizes = {"size": vram + plan.total(RAM), "size_vram": vram}
            running[name] = {**sizes, "expires_at": expires_at, "context_length": plan.context}
        for name, encoder in self._service.encoders.running().items():
            spec = encoder.spec
            sizes = {"size": spec.memory_bytes, "size_vram": spec.memory_bytes if spec.on_gpu else 0}
            running[name] = {**sizes, "expires_at": timestamp(encoder.unloads_at), "context_length": spec.max_tokens}
        return running

    async def running(self, _: Request) -> Response:
        in_memory = self._in_memory()
        entries = await asyncio.to_thread(self._entries, list(in_memory))
        return JSONResponse({"models": [entry | in_memory[name] for name, entry in entries.items()]})

    def _as_chat_model(self, pack: Pack, current: ModelRecord) -> tuple[list[str], int, str]:
        """Its capabilities, context and template. Until it has been loaded, the context is an estimate."""
        record, spec = self._host.records.get(pack.name), self._host.source.spec(pack)
        if record:
            context = record.info.plan.context
        else:
            context = spec.options.max_context or make_plan(spec.shape, current.info.machine, spec.options).context
        template = template_source(spec, Reporter())
        able = {
            "completion": True,
            "tools": True,
            "thinking": format_of(Template(template, "", "")).thoughts is not None,
            "vision": spec.projector is not None,
            "insert": record is not None and record.info.infill is not None,
        }
        return [name for name, is_able in able.items() if is_able], context, template

    def _shown(self, name: str, current: ModelRecord) -> Json:
        pack = self._host.source.pack(name)
        shards = open_shards(pack.paths("model")[0])
        if (role := role_of(shards.headers)) == "chat":
            capabilities, context, template = self._as_chat_model(pack, current)
        else:
            spec = encoder_spec(pack, role, self._host.source.options, on_gpu=False)
            capabilities, context, template = [role], spec.max_tokens, ""
        header, entry = shards.header, _entry(pack)
        facts = {key: value for key, value in header.metadata.items() if _is_plain(value) and "template" not in key}
        facts["general.parameter_count"] = _parameter_count(shards)
        facts[f"{header.architecture}.context_length"] = context  # clients fill it, so it is the one that is served
        shared = {key: entry[key] for key in ("details", "modified_at")}
        parameters = f"num_ctx {context}"  # Continue reads the context from here
        return {
            **shared,
            "capabilities": capabilities,
            "model_info": facts,
            "parameters": parameters,
            "template": template,
        }

    async def show(self, request: Request) -> Response:
        name = await self._service.require((await self._service.read(request, _Named)).model)
        current = await self._service.current_record(request)
        with refusing_failures():
            return JSONResponse(await asyncio.to_thread(self._shown, name, current))

    async def pull(self, request: Request) -> Response:
        """Some clients pull a model before each use, which succeeds for one that is here."""
        name = (await self._service.read(request, _Named)).model
        if not await self._service.resolve(name):
            raise ApiError(
                404, f"There is no pack called {name[:100]!r}, and a request downloads none. Use `strata pack`."
            )
        return JSONResponse({"status": "success"})
