"""The table of routes, and what every request passes through."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.options import ServerOptions
from strata_cli.clients.wire import LOAD_ROUTE, STATUS_ROUTE, TURN_ROUTE
from strata_cli.server.accounts import OWNER, Peer, account_of
from strata_cli.server.apis import (
    chat_completions,
    completions,
    llama_server,
    messages,
    ollama,
    own_turns,
    responses,
    vectors,
)
from strata_cli.server.apis.ollama_input import ChatBody, GenerateBody
from strata_cli.server.errors import ApiError
from strata_cli.server.guards import HEALTH_PATHS, access_middleware
from strata_cli.server.request_queue import OpenRequest
from strata_cli.server.routes.about import About
from strata_cli.server.routes.encoding import encoding_endpoint
from strata_cli.server.routes.generating import Endpoint, Generating
from strata_cli.server.routes.models import Models
from strata_cli.server.routes.ollama_models import OllamaModels
from strata_cli.server.routes.tokens import Tokens
from strata_cli.server.service import Service, open_request

_CLIENT_LEFT = 499  # nginx's status for it. It is only ever recorded, since nobody is there to read it.
# The APIs whose errors are not in OpenAI's shape, by how their paths start.
_ERROR_BODIES: dict[tuple[str, ...], Callable[[ApiError], Json]] = {
    ("/v1/messages", "/messages"): messages.error_body,
    ("/api/",): ollama.error_body,
}


class _Route(NamedTuple):
    method: str
    paths: tuple[str, ...]
    endpoint: Endpoint
    api: str = "other"  # for the log, the metrics and the monitor


def _either(*paths: str) -> tuple[str, ...]:
    """With /v1 and without, as llama-server has them."""
    return tuple(start + path for path in paths for start in ("/v1", ""))


def _chat_routes(service: Service) -> Iterator[_Route]:
    generating, tokens = Generating(service), Tokens(service)
    endpoint, ollamas = generating.endpoint, generating.ollama_endpoint
    yield _Route(
        "POST", _either("/chat/completions"), endpoint(chat_completions.Body, chat_completions.prepare), "chat"
    )
    yield _Route("POST", ("/v1/completions",), endpoint(completions.Body, completions.prepare), "completions")
    yield _Route("POST", _either("/responses"), endpoint(responses.Body, responses.prepare), "responses")
    yield _Route("POST", _either("/messages"), endpoint(messages.Body, messages.prepare), "messages")
    completion = endpoint(llama_server.CompletionBody, llama_server.prepare_completion)
    yield _Route("POST", ("/completion", "/completions"), completion, "completion")
    yield _Route("POST", ("/infill",), endpoint(llama_server.InfillBody, llama_server.prepare_infill), "infill")
    yield _Route("POST", ("/api/chat",), ollamas(ChatBody), "ollama_chat")
    yield _Route("POST", ("/api/generate",), ollamas(GenerateBody), "ollama_generate")
    yield _Route("POST", (TURN_ROUTE,), endpoint(own_turns.Body, own_turns.prepare), "chat")
    yield _Route("POST", _either("/messages/count_tokens"), tokens.count, "count_tokens")
    yield _Route("POST", ("/tokenize",), tokens.tokenize, "tokenize")
    yield _Route("POST", ("/detokenize",), tokens.detokenize, "detokenize")
    yield _Route("GET", ("/tokenizer_info",), tokens.info)


def _encoder_routes(service: Service) -> Iterator[_Route]:
    for paths, shape, api in (
        ((*_either("/embeddings"), "/embedding"), vectors.EmbeddingsBody, "embeddings"),
        (_either("/rerank", "/reranking"), vectors.RerankBody, "rerank"),
        (("/api/embed",), vectors.OllamaEmbedBody, "ollama_embed"),
        (("/api/embeddings",), vectors.OllamaEmbeddingBody, "ollama_embed"),
    ):
        yield _Route("POST", paths, encoding_endpoint(service, shape), api)


def _server_routes(service: Service) -> Iterator[_Route]:
    models, ollamas, about = Models(service), OllamaModels(service), About(service)
    yield _Route("POST", ("/models/load",), models.load, "load")
    yield _Route("POST", ("/models/unload",), models.unload, "unload")
    yield _Route("POST", (LOAD_ROUTE,), models.load_with_context, "load")
    yield _Route("GET", (*_either("/models"), "/v1/models/{name:path}"), models.listing)
    yield _Route("GET", ("/props",), models.props, "props")
    yield _Route("GET", ("/api/version",), ollamas.version)
    yield _Route("GET", ("/api/tags",), ollamas.tags)
    yield _Route("GET", ("/api/ps",), ollamas.running)
    yield _Route("POST", ("/api/show",), ollamas.show)
    yield _Route("POST", ("/api/pull",), ollamas.pull)
    yield _Route("GET", ("/",), about.root)
    yield _Route("GET", HEALTH_PATHS, about.health)
    yield _Route("GET", ("/metrics",), about.metrics)
    yield _Route("GET", (STATUS_ROUTE,), about.status)


class _Refusals:
    def __init__(self, service: Service) -> None:
        self._metrics = service.metrics

    def response(self, scope: Scope, error: ApiError) -> Response:
        path = scope["path"]
        self._metrics.refused(open_request(Request(scope)), path, error.status, error.code)
        shapes = (shape for starts, shape in _ERROR_BODIES.items() if path.startswith(starts))
        return error.response(next(shapes, ApiError.for_openai)(error))

    async def handle(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            self._metrics.refused(open_request(request), request.url.path, _CLIENT_LEFT, "client_left")
            return Response(status_code=_CLIENT_LEFT)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"There is no route {request.method} {request.url.path[:200]}.")
        elif isinstance(error, StrataError):
            error = ApiError.of(error)
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"The server could not read or write a file: {error}.")
        return self.response(request.scope, error)


class _Arrivals:
    """Gives each request its account and its record, and takes it out of the queue however it ends."""

    def __init__(self, app: ASGIApp, service: Service, apis: dict[str, str], *, has_key: bool) -> None:
        self._app, self._service, self._apis, self._has_key = app, service, apis, has_key

    async def _account(self, scope: Scope) -> str:
        if self._has_key or scope["path"] in HEALTH_PATHS:  # which say the same to everyone, and must be quick
            return OWNER
        peer: Peer = scope["state"]["peer"]
        if peer.account is None:
            peer.account = await asyncio.to_thread(account_of, scope["client"], scope["server"])
        return peer.account

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["client"]:  # it has gone already
            return
        opened = OpenRequest(self._apis.get(scope["path"], "other"), await self._account(scope))
        scope["state"]["opened"] = opened
        try:
            await self._app(scope, receive, send)
        finally:
            self._service.queue.release(opened)


def make_app(service: Service, options: ServerOptions) -> Starlette:
    table = [*_chat_routes(service), *_encoder_routes(service), *_server_routes(service)]
    apis, refusals = {path: route.api for route in table for path in route.paths}, _Refusals(service)
    failures = (ApiError, StrataError, OSError, HTTPException, ClientDisconnect)
    handlers: dict[Any, Any] = dict.fromkeys(failures, refusals.handle)
    arrivals = Middleware(_Arrivals, service, apis, has_key=bool(options.api_key))
    return Starlette(
        routes=[Route(path, route.endpoint, methods=[route.method]) for route in table for path in route.paths],
        middleware=[arrivals, *access_middleware(options, refusals.response)],
        exception_handlers=handlers,
    )
