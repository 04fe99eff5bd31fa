"""Who may call the server, and how much they may send."""

import ipaddress
import itertools
import json
import re
import secrets
import socket
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_cli.base.addresses import is_loopback
from strata_cli.base.json_values import MAX_NESTING, Json, nesting
from strata_cli.base.options import ServerOptions
from strata_cli.base.text import encodable_json, format_size
from strata_cli.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 64 * 10**6
# A value costs far more memory than the few bytes that spell it.
_MAX_BRACKETS = 10**6
_MAX_COMMAS = 4 * 10**6
_MAX_OBJECTS = 100_000

_LOOPBACK_PAGES = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_DESKTOP_APPS = r"(app|tauri|vscode-webview)://.*"  # no web page can have one of these origins
_OWN_ORIGINS = f"{_LOOPBACK_PAGES}|{_DESKTOP_APPS}"


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class AccessGuard:
    """With a key, requires it. Without one, keeps web pages out: any of them can send requests to this machine."""

    def __init__(self, app: ASGIApp, api_key: str | None, host: str, origins: str = _OWN_ORIGINS) -> None:
        self._app, self._key, self._origins = app, api_key, re.compile(origins)
        self._public = not is_loopback(host)
        self._names = {host.lower(), socket.gethostname().lower()} if self._public else set()

    def _is_own_name(self, host: str) -> bool:
        """A page can make its own domain name resolve to this server, but it can't do that to a bare address."""
        if is_loopback(host) or host in self._names:
            return True
        try:
            return bool(ipaddress.ip_address(host)) and self._public
        except ValueError:
            return False

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else "")
            if path == "/health" or any(
                secrets.compare_digest(o.encode("latin-1"), self._key.encode()) for o in offered
            ):
                return None
            return ApiError(401, "The API key is missing or wrong. Send it as a Bearer token, or in x-api-key.")
        if "origin" in headers and not self._origins.fullmatch(headers["origin"]):
            advice = "Start the server with --allow-origin and the page's origin, or with --api-key."
            return ApiError(403, f"Requests from web pages on other sites are refused. {advice}")
        if "host" in headers and not self._is_own_name(_host_of("//" + headers["host"])):
            return ApiError(
                403, "The Host header doesn't name this machine. Start the server with --api-key to allow it."
            )
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)


def access_middleware(options: ServerOptions) -> list[Middleware]:
    """A preflight carries no key, so CORS is the outer layer. With a key, any page that knows it may call."""
    named = options.allow_origin.split(",") if options.allow_origin else []
    origins = ".*" if options.api_key or "*" in named else "|".join([_OWN_ORIGINS, *map(re.escape, named)])
    cors = Middleware(
        CORSMiddleware,
        allow_origin_regex=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return [cors, Middleware(AccessGuard, api_key=options.api_key, host=options.host, origins=origins)]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _load(data: bytes) -> Json:
    too_deep = ApiError(400, f"The body nests deeper than the limit of {MAX_NESTING} levels.")
    if (brackets := data.count(b"[") + data.count(b"{")) > _MAX_BRACKETS:
        raise ApiError(400, f"The body has more than the limit of {_MAX_BRACKETS:,} brackets and braces.")
    if data.count(b",") > _MAX_COMMAS:
        raise ApiError(400, f"The body has more than the limit of {_MAX_COMMAS:,} commas. Split the batch.")
    objects = itertools.count(1)

    def counted(members: Json) -> Json:
        if next(objects) > _MAX_OBJECTS:
            raise ApiError(400, f"The body has more than the limit of {_MAX_OBJECTS:,} objects.")
        return members

    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        value = json.loads(text, parse_constant=_refuse_constant, object_hook=counted)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if brackets > MAX_NESTING and nesting(value) > MAX_NESTING:
        raise too_deep
    # Agents cut text in the middle of an emoji.
    return encodable_json(value) if "\\ud" in text or "\\uD" in text or not text.isascii() else value


def parse_body(data: bytes, shape: type[Body]) -> Body:
    try:
        return shape.model_validate(_load(data))
    except ValidationError as error:
        # Of the ways to read a union, the one that got furthest is the one that was meant.
        problem = max(error.errors(include_url=False, include_input=False), key=lambda each: _reach(each["loc"]))
        place = ".".join(str(step)[:64] for step in problem["loc"] if isinstance(step, int) or _is_field_name(step))
        reason = re.sub(r"^Value error, | or instance of \w+", "", problem["msg"])
        raise ApiError(400, f"{place}: {reason}.") from None


def _reach(steps: Sequence[int | str]) -> tuple[int, list[int]]:
    return len(steps), [step for step in steps if isinstance(step, int)]


def _is_field_name(step: str) -> bool:
    """As opposed to the name that pydantic gives a branch of a union."""
    return step.isidentifier() and step[0].islower() and step not in ("str", "int", "bool", "float")


async def read_body(request: Request, shape: type[Body]) -> Body:
    too_large = ApiError(413, f"The body is larger than the limit of {format_size(MAX_BODY_BYTES)}.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(400, "The body is compressed (Content-Encoding). Send it as plain JSON.")
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return await run_in_threadpool(parse_body, bytes(data), shape)
