"""The routes."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, StrictInt
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.clients.wire import LOAD_ROUTE, STATUS_ROUTE, TURN_ROUTE
from strata_cli.engine.types.request import Request as EngineRequest
from strata_cli.server.about import About
from strata_cli.server.apis import chat_completions, completions, messages, own_turns, responses
from strata_cli.server.apis.fields import Generation, Lenient
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import STREAM_HEADERS, Exchange, Writer
from strata_cli.server.guards import access_middleware, read_body
from strata_cli.server.service import Service

Body = TypeVar("Body", bound=Generation | own_turns.Body)
Endpoint = Callable[[Request], Awaitable[Response]]


class _Addressed(Lenient):
    model: str = ""


class _Text(_Addressed):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True


class _Tokens(_Addressed):
    tokens: list[StrictInt] = Field(max_length=2**21, fail_fast=True)


class _Load(_Addressed):
    context: int = Field(0, ge=0, le=2**24)


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def generating(
        self, api: str, shape: type[Body], prepare: Callable[[ChatModel, Body], tuple[list[EngineRequest], Writer]]
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, shape)
            async with self._service.using(body.model, request.is_disconnected) as model:
                try:
                    requests, writer = await run_in_threadpool(prepare, model, body)
                except ContextOverflowError as error:
                    if not (isinstance(body, responses.Body) and body.stream):
                        raise
                    return self._streamed_overflow(request, responses.ResponseWriter(model.name, body), error)
                job = await self._service.start(api, model, requests)
            return Exchange(self._service, job, writer, streamed=body.stream)

        return endpoint

    def _streamed_overflow(self, request: Request, writer: Writer, error: ContextOverflowError) -> Response:
        """Codex compacts its history only on hearing of it this way."""
        self._service.metrics.refused(request.url.path, 400, "context_length_exceeded")
        return Response("".join([*writer.opening(), *writer.failure(ApiError.of(error))]), 200, STREAM_HEADERS)

    async def count_tokens(self, request: Request) -> Response:
        body = await read_body(request, messages.Body)
        async with self._service.using(body.model, request.is_disconnected) as model:
            return JSONResponse({"input_tokens": await run_in_threadpool(lambda: model.count_tokens(body.turn()))})

    async def tokenize(self, request: Request) -> Response:
        body = await read_body(request, _Text)
        add_bos = body.add_special_tokens and bool(body.prompt)
        async with self._service.using(body.model, request.is_disconnected) as model:
            tokens = await run_in_threadpool(model.engine.tokenize, [body.prompt], add_bos=add_bos)
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": model.engine.info.plan.context})

    async def detokenize(self, request: Request) -> Response:
        body = await read_body(request, _Tokens)
        async with self._service.using(body.model, request.is_disconnected) as model:
            return JSONResponse({"prompt": await run_in_threadpool(model.engine.detokenize, body.tokens)})

    async def load(self, request: Request) -> Response:
        body = await read_body(request, _Load)
        if not self._service.host.pack_named(body.model):
            raise ApiError(404, f"The server has no pack called {body.model[:100]}. `strata models` lists them.")
        async with self._service.using(body.model, request.is_disconnected, body.context) as model:
            info = model.engine.info
        facts = {"context": info.plan.context, "parallel": info.plan.sequences, "sees_pictures": info.sees_pictures}
        return JSONResponse({"model": model.name, **facts})

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"There is no route {request.method} {request.url.path[:200]}.")
        elif isinstance(error, StrataError):
            error = ApiError.of(error)
        elif not isinstance(error, ApiError):
            error = ApiError(400, "The connection closed before the request could be answered.")
        self._service.metrics.refused(request.url.path, error.status, error.for_openai()["error"]["code"])
        return error.response(request.url.path)


def make_app(service: Service, options: ServerOptions) -> Starlette:
    routes, about = _Routes(service), About(service)
    posts: dict[str, Endpoint] = {
        "/v1/chat/completions": routes.generating("chat", chat_completions.Body, chat_completions.prepare),
        "/v1/completions": routes.generating("completions", completions.Body, completions.prepare),
        "/v1/responses": routes.generating("responses", responses.Body, responses.prepare),
        "/v1/messages": routes.generating("messages", messages.Body, messages.prepare),
        "/v1/messages/count_tokens": routes.count_tokens,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
        LOAD_ROUTE: routes.load,
        TURN_ROUTE: routes.generating("chat", own_turns.Body, own_turns.prepare),
    }
    gets: dict[str, Endpoint] = {
        "/v1/models": about.models,
        "/v1/models/{name:path}": about.models,
        "/props": about.props,
        "/tokenizer_info": about.tokenizer_info,
        "/health": about.health,
        "/metrics": about.metrics,
        STATUS_ROUTE: about.status,
    }
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, StrataError, HTTPException, ClientDisconnect), routes.refuse)
    return Starlette(
        routes=[
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            *(Route(path, endpoint) for path, endpoint in gets.items()),
        ],
        middleware=access_middleware(options),
        exception_handlers=handlers,
    )
