"""One run of one MCP server, through the official SDK. The SDK is asynchronous, so it runs in a portal's thread."""

import json
import logging
import math
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, TextIO, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

import strata_cli
from strata_cli.base.addresses import is_loopback
from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.programs import command_for
from strata_cli.chat.conversation import Tool
from strata_cli.sessions.tools.config import ServerConfig
from strata_cli.sessions.tools.programs import filled_in, find_program, working_folder

MAX_TOOLS = 1000  # of one server
_START_SECONDS = 120  # npx and uvx may first download the server
_PROBE_SECONDS = 5
_CONNECT_SECONDS = 30
_CHECK_IN_SECONDS = 0.1
_LAST_WORDS_BYTES = 600

for _name in ("mcp", "client"):  # the SDK's loggers, whose tracebacks would be printed over the screen
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class ServerLostError(StrataError):
    """The server has died or hangs, so it must be started again."""


def _ends_in_time(future: futures.Future[Any], deadline: float, check_in: Callable[[], None]) -> bool:
    while not future.done():
        check_in()
        if time.monotonic() > deadline:
            return False
        futures.wait([future], _CHECK_IN_SECONDS)
    return True


def _block_as_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[A link to {block.uri}]"
    if not isinstance(block, types.EmbeddedResource):
        return f"[Data of type {block.mime_type} was left out here: only text is taken from tools.]"
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.resource.uri} was left out here: only text is taken from tools.]"


def _length_of_values(value: Any) -> int:
    """The characters in a JSON value's strings and numbers."""
    if isinstance(value, dict):
        return sum(map(_length_of_values, value.values()))
    if isinstance(value, list):
        return sum(map(_length_of_values, value))
    return 0 if value is None or isinstance(value, bool) else len(str(value))


def _as_text(result: types.CallToolResult) -> str:
    """Most servers give their structured data in the text too. It is added where the text is only a summary."""
    texts, data = list(map(_block_as_text, result.content)), result.structured_content
    has_only_text = all(isinstance(block, types.TextContent) for block in result.content)  # or data may be a picture
    is_summary = not texts or _length_of_values(data) > sum(map(len, texts))
    if data is not None and has_only_text and is_summary:
        texts.append(json.dumps(data, ensure_ascii=False))
    return "\n".join(texts)


async def _list_tools(client: Client) -> list[Tool]:
    tools: dict[str, Tool] = {}
    cursor = None
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: Tool(each.name, each.description or "", each.input_schema) for each in page.tools}
        if len(tools) > MAX_TOOLS:
            raise StrataError(f"It has more than the limit of {MAX_TOOLS:,} tools.")
        if not (cursor := page.next_cursor):
            break
    return list(tools.values())


class Connection:
    """Starts the server at once. Its methods block, and `check_in` may raise to end the wait."""

    def __init__(self, server: ServerConfig, portal: BlockingPortal) -> None:
        self._server, self._portal = server, portal
        self._error_output = tempfile.TemporaryFile()  # noqa: SIM115
        self._http_status = 0  # of the last request
        self._started: futures.Future[tuple[Client, list[Tool]]] = futures.Future()
        self._start_deadline = time.monotonic() + _START_SECONDS
        self._running = portal.start_task_soon(self._run)

    def _program(self) -> StdioServerParameters:
        """Of Strata's own environment, the SDK passes on only PATH, HOME and the like."""
        entry, folder = self._server.entry, working_folder(self._server)
        variables = {name: filled_in(value) for name, value in entry.env.items()}
        program = find_program(filled_in(entry.command), folder, variables.get("PATH") or os.environ.get("PATH", ""))
        words, added = command_for(program, list(map(filled_in, entry.args)))
        return StdioServerParameters(command=words[0], args=words[1:], env=variables | added, cwd=folder)

    def _http_client(self, host: str, **_: Any) -> httpx2.AsyncClient:
        async def note_status(response: httpx2.Response) -> None:
            self._http_status = response.status_code

        headers = {name: filled_in(value).strip() for name, value in self._server.entry.headers.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):  # httpx2's own error would show the secret
                raise StrataError(f"Its header {name} has a character that HTTP can't carry. Correct it.")
        return httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
            trust_env=not is_loopback(host),
            event_hooks={"response": [note_status]},
        )

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        entry = self._server.entry
        url = filled_in(entry.url).strip()
        address = urlsplit(url)
        async with AsyncExitStack() as stack:
            if entry.command:
                transport = stdio_client(self._program(), errlog=cast(TextIO, self._error_output))
            elif address.scheme not in ("http", "https") or not address.hostname:
                raise StrataError('Its "url" should start with http:// or https://. Correct it.')
            elif entry.type == "sse" or (not entry.type and address.path.rstrip("/").endswith("/sse")):
                transport = sse_client(url, httpx_client_factory=partial(self._http_client, address.hostname))
            else:
                http = await stack.enter_async_context(self._http_client(address.hostname))
                transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
            about = types.Implementation(name="strata", version=strata_cli.__version__)
            async with Client(transport, client_info=about, cache=None, validate_tool_results=False) as client:
                yield client

    async def _run(self) -> None:
        """Lasts until `close` cancels it, or the transport fails."""
        try:
            async with self._client() as client:
                self._started.set_result((client, await _list_tools(client)))
                await anyio.sleep_forever()
        except Exception as error:  # the SDK and its transports raise many kinds
            if not self._started.done():
                self._started.set_exception(error)

    def _explain(self, error: BaseException) -> str:
        """It never gives the address, which may hold a secret."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._http_status in (401, 403):
            return f'It answered HTTP {self._http_status}. Give its token in "headers": Strata has no OAuth sign-in.'
        if self._http_status >= 300 and self._started.exception():
            return f'It answered HTTP {self._http_status}. Check its "url" and "type".'
        if isinstance(error, httpx2.TransportError):
            return f'It can\'t be reached ({type(error).__name__}). Check that it is running, and its "url".'
        if isinstance(error, ConnectionClosedError):
            return "It has stopped."
        return str(error)[:1000] or type(error).__name__

    def last_words(self) -> str:
        """The end of what the server wrote to its standard error, on lines of its own. Empty if there is none."""
        size = self._error_output.seek(0, os.SEEK_END)
        self._error_output.seek(max(size - _LAST_WORDS_BYTES, 0))
        words = self._error_output.read().decode(errors="replace").strip()
        return f"\nIts last output:\n{words}" if words else ""

    def tools(self, check_in: Callable[[], None]) -> list[Tool]:
        """Waits for the server to start. Raises ServerLostError if it doesn't."""
        if not _ends_in_time(self._started, self._start_deadline, check_in):
            raise ServerLostError(f"It gave no answer in {_START_SECONDS} s.")
        if error := self._started.exception():
            raise ServerLostError(self._explain(error))
        return self._started.result()[1]

    async def _probe(self) -> bool:
        """Whether the server still answers. One that doesn't is closed."""
        client, _ = self._started.result()
        with anyio.move_on_after(_PROBE_SECONDS), suppress(Exception):
            await client.list_tools()
            return True
        self.close()
        return False

    def is_alive(self, check_in: Callable[[], None]) -> bool:
        if self._running.done():
            return False
        self.tools(check_in)
        probe = self._portal.start_task_soon(self._probe)
        return _ends_in_time(probe, math.inf, check_in) and probe.result()

    def call(self, tool: str, arguments: Json, check_in: Callable[[], None]) -> tuple[str, bool]:
        """Returns the result's text, and whether the call failed. Raises ServerLostError."""
        self.tools(check_in)
        client, seconds = self._started.result()[0], self._server.entry.timeout_seconds
        calling = self._portal.start_task_soon(client.call_tool, tool, arguments)
        try:
            if not _ends_in_time(calling, time.monotonic() + seconds, check_in):
                raise ServerLostError(f'It gave no answer in {seconds:g} s, which is its "timeout".')
        finally:
            if calling.cancel():  # the SDK tells the server. One that is too busy to hear that is closed by the probe.
                self._portal.start_task_soon(self._probe)
        error = calling.exception()
        if isinstance(error, ConnectionClosedError):
            raise ServerLostError(self._explain(error))
        if error:
            return self._explain(error), True
        return _as_text(calling.result()), calling.result().is_error

    def close(self) -> None:
        """Returns at once. The SDK ends the server's input, and kills it if it doesn't then exit."""
        self._running.cancel()
