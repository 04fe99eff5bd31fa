"""The routes that embed and rerank."""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from strata_cli.engine.encoder.client import Encoded
from strata_cli.packs.manifest import Pack
from strata_cli.server.apis.vectors import EncoderBody
from strata_cli.server.errors import ApiError, refusing_failures
from strata_cli.server.host import Host, ModelSource
from strata_cli.server.request_queue import OpenRequest, Stage
from strata_cli.server.routes.generating import Endpoint
from strata_cli.server.service import Service, open_request, unless_client_leaves

_MOST_VALUES_ON_THE_LOOP = 4096  # a reply of more is written on a thread
_SHUTDOWN_POLL_SECONDS = 0.25


def _pack_called(source: ModelSource, name: str) -> Pack:
    if not (found := source.resolve(name)):
        raise ApiError.no_such_pack(name)
    with refusing_failures():
        return source.pack(found)


async def _encode(service: Service, opened: OpenRequest, pack: Pack, body: EncoderBody) -> Encoded:
    inputs = body.inputs()
    async with service.encoders.using(pack, body.role) as encoder:
        width = (await encoder.start()).width
        body.check_width(width)
        opened.vector_values = len(inputs) * width
        service.queue.hold(opened)
        return await encoder.encode(inputs, body.ranked_against, body.cut_to)


async def _unless_server_stops(host: Host, work: Awaitable[Encoded]) -> Encoded:
    working = asyncio.ensure_future(work)
    try:
        while not working.done():
            if host.closing:
                raise ApiError(503, "The server is shutting down.")
            await asyncio.wait([working], timeout=_SHUTDOWN_POLL_SECONDS)
        return working.result()
    finally:
        working.cancel()


def encoding_endpoint(service: Service, shape: type[EncoderBody]) -> Endpoint:
    """Vectors of two models can't be compared, so no model ever stands in for the one that is named."""

    async def answer(request: Request) -> Response:
        body, opened = await service.read(request, shape), open_request(request)
        if not body.model.strip():
            raise ApiError(400, f"model must name the pack to use for {body.role}. `strata models` lists them.")
        pack = await asyncio.to_thread(_pack_called, service.host.source, body.model)
        await service.current_record(request)  # its plan says how much memory there is
        opened.stage, opened.model = Stage.RUNNING, pack.name
        encoding = _unless_server_stops(service.host, _encode(service, opened, pack, body))
        encoded = await unless_client_leaves(request, encoding)
        seconds = time.perf_counter() - opened.arrived_at
        service.metrics.encoded(opened, encoded, seconds)
        write = partial(body.answer, body.model, encoded, seconds)
        content = write() if encoded.rows.size <= _MOST_VALUES_ON_THE_LOOP else await asyncio.to_thread(write)
        return Response(content, media_type="application/json")

    return answer
