"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, StrictInt
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.clients.wire import LOAD_ROUTE, STATUS_ROUTE, TURN_ROUTE
from strata_cli.engine.types.request import Request as EngineRequest
from strata_cli.server.about import About
from strata_cli.server.accounts import OWNER, Peer, account_of
from strata_cli.server.apis import chat_completions, completions, messages, own_turns, responses
from strata_cli.server.apis.field_types import Lenient
from strata_cli.server.apis.fields import Generation
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import STREAM_HEADERS, Exchange, Writer
from strata_cli.server.guards import access_middleware
from strata_cli.server.request_queue import OpenRequest
from strata_cli.server.service import Service, open_request

Body = TypeVar("Body", bound=Generation | own_turns.Body)
Endpoint = Callable[[Request], Awaitable[Response]]

_CLIENT_LEFT = 499  # nginx's status for it. It is only ever recorded, since nobody is there to read it.
# For the log, the metrics and the monitor.
_API_NAMES = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "count_tokens",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
    "/props": "props",
    LOAD_ROUTE: "load",
    TURN_ROUTE: "chat",
}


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

    @asynccontextmanager
    async def _using(self, request: Request, name: str) -> AsyncIterator[ChatModel]:
        async with self._service.using(request, await self._service.resolve(name)) as model:
            yield model

    def generating(
        self, shape: type[Body], prepare: Callable[[ChatModel, Body], tuple[list[EngineRequest], Writer]]
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await self._service.read(request, shape, generates=True)
            async with self._using(request, body.model) as model:
                try:
                    sequences, writer = await self._service.work(request, partial(prepare, model, body))
                    job = await self._service.start(request, model, sequences)
                except ContextOverflowError as error:
                    if not (isinstance(body, responses.Body) and body.stream):
                        raise
                    return self._streamed_overflow(request, responses.ResponseWriter(model.name, body), error)
            return Exchange(self._service, job, writer, streamed=body.stream)

        return endpoint

    def _streamed_overflow(self, request: Request, writer: Writer, error: ContextOverflowError) -> Response:
        """Codex compacts its history only on hearing of it this way."""
        refusal = ApiError.of(error)
        self.record_refusal(request.scope, refusal)
        return Response("".join([*writer.opening(), *writer.failure(refusal)]), 200, STREAM_HEADERS)

    async def count_tokens(self, request: Request) -> Response:
        body = await self._service.read(request, messages.Body)
        async with self._using(request, body.model) as model:
            count = await self._service.work(request, lambda: model.count_tokens(body.turn()))
        return JSONResponse({"input_tokens": count})

    async def tokenize(self, request: Request) -> Response:
        def answer() -> Response:
            tokens = model.engine.tokenize([body.prompt], add_bos=body.add_special_tokens and bool(body.prompt))
            context = model.engine.info.plan.context
            return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": context})

        body = await self._service.read(request, _Text)
        async with self._using(request, body.model) as model:
            return await self._service.work(request, answer)

    async def detokenize(self, request: Request) -> Response:
        body = await self._service.read(request, _Tokens)
        async with self._using(request, body.model) as model:
            text = await self._service.work(request, partial(model.engine.detokenize, body.tokens))
        return JSONResponse({"prompt": text})

    async def load(self, request: Request) -> Response:
        body = await self._service.read(request, _Load)
        if not (pack := await self._service.resolve(body.model)):
            raise ApiError(404, f"The server has no pack called {body.model[:100]}. `strata models` lists them.")
        async with self._service.using(request, pack, body.context) as model:
            info = model.engine.info
        facts = {"context": info.plan.context, "parallel": info.plan.sequences, "sees_pictures": info.sees_pictures}
        return JSONResponse({"model": model.name, **facts})

    def record_refusal(self, scope: Scope, error: ApiError) -> None:
        self._service.metrics.refused(open_request(Request(scope)), scope["path"], error.status, error.code)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            self._service.metrics.refused(open_request(request), request.url.path, _CLIENT_LEFT, "client_left")
            return Response(status_code=_CLIENT_LEFT)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"There is no route {request.method} {request.url.path[:200]}.")
        elif isinstance(error, StrataError):
            error = ApiError.of(error)
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"The server could not read or write a file: {error}.")
        self.record_refusal(request.scope, error)
        return error.response(request.url.path)


class _Arrivals:
    """Gives each request its account and its record, and takes it out of the queue however it ends."""

    def __init__(self, app: ASGIApp, service: Service, *, has_key: bool) -> None:
        self._app, self._service, self._has_key = app, service, has_key

    async def _account(self, scope: Scope) -> str:
        if self._has_key or scope["path"] == "/health":  # which says the same to everyone, and must be quick
            return OWNER
        peer: Peer = scope["state"]["peer"]
        if peer.account is None:
            peer.account = await asyncio.to_thread(account_of, scope["client"], scope["server"])
        return peer.account

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["client"]:  # it has gone already
            return
        opened = OpenRequest(_API_NAMES.get(scope["path"], "other"), await self._account(scope))
        scope["state"]["opened"] = opened
        try:
            await self._app(scope, receive, send)
        finally:
            self._service.queue.release(opened)


def make_app(service: Service, options: ServerOptions) -> Starlette:
    routes, about = _Routes(service), About(service)
    posts: dict[str, Endpoint] = {
        "/v1/chat/completions": routes.generating(chat_completions.Body, chat_completions.prepare),
        "/v1/completions": routes.generating(completions.Body, completions.prepare),
        "/v1/responses": routes.generating(responses.Body, responses.prepare),
        "/v1/messages": routes.generating(messages.Body, messages.prepare),
        "/v1/messages/count_tokens": routes.count_tokens,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
        LOAD_ROUTE: routes.load,
        TURN_ROUTE: routes.generating(own_turns.Body, own_turns.prepare),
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
    failures = (ApiError, StrataError, OSError, HTTPException, ClientDisconnect)
    handlers: dict[Any, Any] = dict.fromkeys(failures, routes.refuse)
    arrivals = Middleware(_Arrivals, service, has_key=bool(options.api_key))
    return Starlette(
        routes=[
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            *(Route(path, endpoint) for path, endpoint in gets.items()),
        ],
        middleware=[arrivals, *access_middleware(options, routes.record_refusal)],
        exception_handlers=handlers,
    )
