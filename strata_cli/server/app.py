"""The routes."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, StrictInt
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.options import ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Json
from strata_cli.engine.types.request import Request as EngineRequest
from strata_cli.server.apis import chat_completions, completions, messages, responses
from strata_cli.server.apis.fields import Generation, Lenient
from strata_cli.server.client import STATUS_ROUTE
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import STREAM_HEADERS, Exchange, Writer
from strata_cli.server.guards import AccessGuard, read_body
from strata_cli.server.service import Service

Body = TypeVar("Body", bound=Generation)
Endpoint = Callable[[Request], Awaitable[Response]]


class _Text(Lenient):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = True


class _Tokens(Lenient):
    tokens: list[StrictInt] = Field(max_length=2**21)


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._model, self._engine = service, service.model, service.model.engine
        self._started = int(time.time())

    def generating(
        self, api: str, shape: type[Body], prepare: Callable[[ChatModel, Body], tuple[list[EngineRequest], Writer]]
    ) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, shape)
            try:
                requests, writer = await run_in_threadpool(prepare, self._model, body)
            except ContextOverflowError as error:
                if not (isinstance(body, responses.Body) and body.stream):
                    raise
                # Codex compacts its history only on hearing of it this way.
                writer = responses.ResponseWriter(self._model.name, body)
                self._service.ledger.refused(request.url.path, 400, "context_length_exceeded")
                return Response("".join([*writer.opening(), *writer.failure(ApiError.of(error))]), 200, STREAM_HEADERS)
            return Exchange(self._service, await self._service.start(api, requests), writer, streamed=body.stream)

        return endpoint

    async def count_tokens(self, request: Request) -> Response:
        body = await read_body(request, messages.Body)
        return JSONResponse({"input_tokens": await run_in_threadpool(lambda: self._model.count_tokens(body.turn()))})

    async def tokenize(self, request: Request) -> Response:
        body = await read_body(request, _Text)
        add_bos = body.add_special_tokens and bool(body.prompt)
        tokens = await run_in_threadpool(self._engine.tokenize, [body.prompt], add_bos=add_bos)
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": self._engine.info.plan.context})

    async def detokenize(self, request: Request) -> Response:
        body = await read_body(request, _Tokens)
        return JSONResponse({"prompt": await run_in_threadpool(self._engine.detokenize, body.tokens)})

    async def tokenizer_info(self, _: Request) -> Response:
        info = self._engine.info
        return JSONResponse({"eos_token": info.eos_text, "bos_token": info.bos_text or None, "pad_token": None})

    def _model_entry(self) -> Json:
        """In both OpenAI's shape and Anthropic's."""
        name, when = self._model.name, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        openai = {"id": name, "object": "model", "created": self._started, "owned_by": "strata"}
        anthropic = {"type": "model", "display_name": name, "created_at": when}
        return {**openai, **anthropic, "max_model_len": self._engine.info.plan.context}

    async def models(self, request: Request) -> Response:
        if request.path_params:
            return JSONResponse(self._model_entry())
        return JSONResponse({"object": "list", "data": [self._model_entry()], "has_more": False})

    async def health(self, _: Request) -> Response:
        # The server is healthy even with its engine down: the next request starts that again.
        return JSONResponse({"status": "ok", "engine": "running" if self._engine.pid else "stopped"})

    async def metrics(self, _: Request) -> Response:
        text = self._service.ledger.metrics(await run_in_threadpool(self._engine.status), self._engine.restarts)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def status(self, _: Request) -> Response:
        status, ledger = await run_in_threadpool(self._engine.status, with_routing=True), self._service.ledger
        return JSONResponse(
            {
                "engine": status and vars(status),
                "plan": asdict(self._engine.info.plan),
                "totals": ledger.totals,
                "recent": list(ledger.recent),
            }
        )

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"There is no route {request.method} {request.url.path[:200]}.")
        elif isinstance(error, StrataError):
            error = ApiError.of(error)
        elif not isinstance(error, ApiError):
            error = ApiError(400, "The connection closed before the body had arrived.")
        self._service.ledger.refused(request.url.path, error.status, error.for_openai()["error"]["code"])
        return error.response(request.url.path)


def make_app(service: Service, options: ServerOptions) -> Starlette:
    routes = _Routes(service)
    posts: dict[str, Endpoint] = {
        "/v1/chat/completions": routes.generating("chat", chat_completions.Body, chat_completions.prepare),
        "/v1/completions": routes.generating("completions", completions.Body, completions.prepare),
        "/v1/responses": routes.generating("responses", responses.Body, responses.prepare),
        "/v1/messages": routes.generating("messages", messages.Body, messages.prepare),
        "/v1/messages/count_tokens": routes.count_tokens,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
    }
    gets: dict[str, Endpoint] = {
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.models,
        "/tokenizer_info": routes.tokenizer_info,
        "/health": routes.health,
        "/metrics": routes.metrics,
        STATUS_ROUTE: routes.status,
    }
    origins = ".*" if options.api_key else r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, StrataError, HTTPException, ClientDisconnect), routes.refuse)
    return Starlette(
        routes=[
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            *(Route(path, endpoint) for path, endpoint in gets.items()),
        ],
        middleware=[
            Middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"]),
            Middleware(AccessGuard, api_key=options.api_key, host=options.host),
        ],
        exception_handlers=handlers,
    )
