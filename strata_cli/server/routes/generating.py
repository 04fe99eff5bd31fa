"""The routes that make a chat model write."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from strata_cli.base.errors import ContextOverflowError
from strata_cli.chat.chat_model import ChatModel
from strata_cli.engine.types.request import Request as EngineRequest
from strata_cli.server.apis import ollama, own_turns, responses
from strata_cli.server.apis.fields import Generation
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Exchange, Writer
from strata_cli.server.service import Service, open_request

Body = TypeVar("Body", bound=Generation | own_turns.Body)
Prepare = Callable[[ChatModel, Body], tuple[list[EngineRequest], Writer]]
Endpoint = Callable[[Request], Awaitable[Response]]


class Generating:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def _answer(self, request: Request, pack: str | None, body: Body, prepare: Prepare[Body]) -> Response:
        async with self._service.using(request, pack) as model:
            try:
                sequences, writer = await self._service.work(request, partial(prepare, model, body))
                job = await self._service.start(request, model, sequences)
            except ContextOverflowError as error:
                if not (isinstance(body, responses.Body) and body.stream):
                    raise
                return self._streamed_overflow(request, responses.ResponseWriter(model.name, body), error)
        return Exchange(self._service, job, writer, streamed=body.stream)

    def _streamed_overflow(self, request: Request, writer: Writer, error: ContextOverflowError) -> Response:
        """Codex compacts its history only on hearing of it this way."""
        refusal = ApiError.of(error)
        self._service.metrics.refused(open_request(request), request.url.path, refusal.status, refusal.code)
        return Response("".join([*writer.opening(), *writer.failure(refusal)]), 200, writer.stream_headers)

    def endpoint(self, shape: type[Body], prepare: Prepare[Body]) -> Endpoint:
        async def answer(request: Request) -> Response:
            body = await self._service.read(request, shape, generates=True)
            return await self._answer(request, await self._service.resolve(body.model), body, prepare)

        return answer

    def ollama_endpoint(self, shape: type[ollama.Body]) -> Endpoint:
        """Ollama's clients choose from its list of models, so a name that means none is a mistake."""

        async def answer(request: Request) -> Response:
            body = await self._service.read(request, shape, generates=True)
            pack = await self._service.require(body.model) if body.model else None
            if body.is_empty:
                return await self._load_or_unload(request, pack or self._service.host.name, body)
            return await self._answer(request, pack, body, ollama.prepare)

        return answer

    async def _load_or_unload(self, request: Request, pack: str, body: ollama.Body) -> Response:
        if body.keeps_model:
            async with self._service.using(request, pack):
                pass
        else:
            self._service.unload(pack)
        return JSONResponse(ollama.OllamaWriter(pack, body).without_reply("load" if body.keeps_model else "unload"))
