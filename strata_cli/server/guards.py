"""Who may call the server, and how much they may send."""

import ipaddress
import json
import secrets
import socket
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_cli.base.text import encodable, format_size
from strata_cli.chat.conversation import MAX_NESTING, nesting
from strata_cli.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 64 * 10**6
_MAX_CONTAINERS = 10**6  # each costs far more memory than the two bytes that spell it


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class AccessGuard:
    """With a key, requires it. Without one, keeps web pages out: any of them can send requests to this machine."""

    def __init__(self, app: ASGIApp, api_key: str | None, host: str) -> None:
        self._app, self._key = app, api_key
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
        advice = "Start the server with --api-key to allow it."
        if "origin" in headers and not is_loopback(_host_of(headers["origin"])):
            return ApiError(403, f"Requests from web pages on other sites are refused. {advice}")
        if "host" in headers and not self._is_own_name(_host_of("//" + headers["host"])):
            return ApiError(403, f"The Host header doesn't name this machine. {advice}")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {encodable(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


def _parse(data: bytes, shape: type[Body]) -> Body:
    too_deep = ApiError(400, f"The body nests deeper than the limit of {MAX_NESTING} levels.")
    if data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS:
        raise ApiError(400, f"The body has more than the limit of {_MAX_CONTAINERS:,} brackets and braces.")
    try:
        value = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if nesting(value) > MAX_NESTING:
        raise too_deep
    if b"\\ud" in data or b"\\uD" in data or b"\xed" in data:  # agents cut text in the middle of an emoji
        value = _without_surrogates(value)
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        # Of the ways to read a union, the one that got furthest is the one that was meant.
        problem = max(error.errors(include_url=False, include_input=False), key=lambda each: len(each["loc"]))
        steps = (str(step) for step in problem["loc"] if isinstance(step, int) or _is_field_name(step))
        raise ApiError(400, f"{'.'.join(steps)}: {problem['msg'].removeprefix('Value error, ')}.") from None


def _is_field_name(step: str) -> bool:
    """As opposed to the name that pydantic gives a branch of a union."""
    return step.isidentifier() and step[0].islower() and step not in ("str", "int", "bool", "float")


async def read_body(request: Request, shape: type[Body]) -> Body:
    too_large = ApiError(413, f"The body is larger than the limit of {format_size(MAX_BODY_BYTES)}.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return await run_in_threadpool(_parse, bytes(data), shape)
