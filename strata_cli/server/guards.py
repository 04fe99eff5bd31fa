"""Who may call the server, and how much they may send."""

import ipaddress
import itertools
import json
import re
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_cli.base.addresses import is_loopback
from strata_cli.base.json_values import MAX_NESTING, Json, nesting
from strata_cli.base.options import ServerOptions
from strata_cli.base.pictures import MAX_ENCODED_PICTURES_BYTES
from strata_cli.base.text import encodable_json, format_size
from strata_cli.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)
Refuse = Callable[[Scope, ApiError], Response]

MAX_TEXT_BYTES = 64 * 10**6  # of a body, apart from its pictures and files
MAX_BODY_BYTES = MAX_TEXT_BYTES + MAX_ENCODED_PICTURES_BYTES
_ATTACHMENT_KEYS = ("data", "url", "image_url", "file_data")  # under which the APIs carry base64
# A value costs far more memory than the few bytes that spell it.
_MAX_BRACKETS = 10**6
_MAX_COMMAS = 4 * 10**6
_MAX_OBJECTS = 100_000

_LOOPBACK_PAGES = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_DESKTOP_APPS = r"(app|tauri|vscode-webview)://.*"  # no web page can have one of these origins
_OWN_ORIGINS = f"{_LOOPBACK_PAGES}|{_DESKTOP_APPS}"
_ANY_ORIGIN = ".*"
# What Docker and Podman call the machine that a container runs on. No public DNS can give out such a name.
_NAMES_IN_CONTAINERS = ("host.docker.internal", "gateway.docker.internal", "host.containers.internal")

HEALTH_PATHS = ("/health", "/v1/health")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def is_from_browser(headers: Headers) -> bool:
    """Over plain HTTP, browsers send Sec-Fetch-Site only to loopback addresses. So their other marks count too."""
    if "origin" in headers or "sec-fetch-site" in headers or "referer" in headers:
        return True
    return "accept-language" in headers and headers.get("user-agent", "").startswith("Mozilla/")


class AccessGuard:
    """With a key, requires it. Without one, keeps web pages out: any of them can send requests to this machine."""

    def __init__(self, app: ASGIApp, api_key: str | None, host: str, origins: str, refuse: Refuse) -> None:
        self._app, self._key, self._origins, self._refuse = app, api_key, re.compile(origins), refuse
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

    def _is_from_foreign_page(self, headers: Headers) -> bool:
        if "origin" in headers:
            return not self._origins.fullmatch(headers["origin"])
        # What a page embeds or links to has no Origin. What it fetches always has, though a desktop app's may not.
        is_cross_site = headers.get("sec-fetch-site", "").lower() == "cross-site"
        return is_cross_site and headers.get("sec-fetch-mode") != "cors" and self._origins.pattern != _ANY_ORIGIN

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else "")
            if path in HEALTH_PATHS or any(
                secrets.compare_digest(o.encode("latin-1"), self._key.encode()) for o in offered
            ):
                return None
            return ApiError(401, "The API key is missing or wrong. Send it as a Bearer token, or in x-api-key.")
        if self._is_from_foreign_page(headers):
            advice = "Start the server with --allow-origin and the page's origin, or with --api-key."
            return ApiError(403, f"Requests from web pages on other sites are refused. {advice}")
        host = _host_of("//" + headers.get("host", "localhost"))
        is_from_container = host in _NAMES_IN_CONTAINERS and not is_from_browser(headers)
        if not (is_from_container or self._is_own_name(host)):
            return ApiError(
                403, "The Host header doesn't name this machine. Start the server with --api-key to allow it."
            )
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        if refusal:
            await self._refuse(scope, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def access_middleware(options: ServerOptions, refuse: Refuse) -> list[Middleware]:
    """A preflight carries no key, so CORS is the outer layer. With a key, any page that knows it may call."""
    named = options.allow_origin.split(",") if options.allow_origin else []
    origins = _ANY_ORIGIN if options.api_key or "*" in named else "|".join([_OWN_ORIGINS, *map(re.escape, named)])
    cors = Middleware(
        CORSMiddleware,
        allow_origin_regex=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return [cors, Middleware(AccessGuard, options.api_key, options.host, origins, refuse)]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _too_large() -> ApiError:
    whole, text = format_size(MAX_BODY_BYTES), format_size(MAX_TEXT_BYTES)
    return ApiError(413, f"The body is larger than the limit of {text}, or {whole} with its pictures. Send less.")


def _load(data: bytes | bytearray) -> Json:
    too_deep = ApiError(400, f"The body nests deeper than the limit of {MAX_NESTING} levels.")
    if (brackets := data.count(b"[") + data.count(b"{")) > _MAX_BRACKETS:
        raise ApiError(400, f"The body has more than the limit of {_MAX_BRACKETS:,} brackets and braces.")
    if data.count(b",") > _MAX_COMMAS:
        raise ApiError(400, f"The body has more than the limit of {_MAX_COMMAS:,} commas. Split the batch.")
    objects, attached_bytes = itertools.count(1), 0

    def counted(members: Json) -> Json:
        nonlocal attached_bytes
        if len(data) > MAX_TEXT_BYTES:
            attached_bytes += sum(len(members[key]) for key in _ATTACHMENT_KEYS if isinstance(members.get(key), str))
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
    if len(data) - attached_bytes > MAX_TEXT_BYTES:
        raise _too_large()
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if brackets > MAX_NESTING and nesting(value) > MAX_NESTING:
        raise too_deep
    # Agents cut text in the middle of an emoji.
    return encodable_json(value) if "\\ud" in text or "\\uD" in text or not text.isascii() else value


def parse_body(data: bytes | bytearray, shape: type[Body]) -> Body:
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


def _mentions_attachment(data: bytearray) -> bool:
    return any(f'"{key}"'.encode() in data for key in _ATTACHMENT_KEYS)


async def receive_body(request: Request, make_room: Callable[[int], None]) -> bytearray:
    """`make_room` gets the size so far, and may raise ApiError."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(400, "The body is compressed (Content-Encoding). Send it as plain JSON.")
    data, size, pieces = bytearray(), 0, request.stream()
    try:
        async for piece in pieces:
            passes_text_limit = size <= MAX_TEXT_BYTES < size + len(piece)
            make_room(size := size + len(piece))
            data += piece
            if size > MAX_BODY_BYTES or (passes_text_limit and not _mentions_attachment(data)):
                raise _too_large()
    except ApiError:
        data.clear()
        async for piece in pieces:  # many clients read no reply until they have sent everything
            if (size := size + len(piece)) > MAX_BODY_BYTES:
                break
        raise
    return data
