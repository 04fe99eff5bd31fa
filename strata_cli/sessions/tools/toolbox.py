"""The tools of a chat: which servers have them, and which the user has allowed."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.json_values import Json, nesting
from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Tool
from strata_cli.sessions.tools import MOST_CALLS
from strata_cli.sessions.tools.config import ServerConfig, default_file, read_servers
from strata_cli.sessions.tools.programs import doubts

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

    from strata_cli.sessions.tools.connection import Connection

_MAX_SCHEMA_NESTING = 48  # a request to a server may nest 64 deep, and a schema lies some way inside it


@dataclass(frozen=True)
class ToolSettings:
    files: Sequence[Path] = ()  # in place of the user's mcp.json
    allowed: Sequence[str] = ()  # patterns for TOOL or SERVER/TOOL
    most_calls: int = MOST_CALLS
    off: bool = False


@dataclass(frozen=True)
class ServerTool:
    server: ServerConfig
    definition: Tool  # under the server's own name for it

    @property
    def label(self) -> str:
        return f"{self.server.name}/{self.definition.name}"

    def matches(self, pattern: str) -> bool:
        """The two names are matched apart, so that no tool can pass for another server's by its own name."""
        server, _, tool = pattern.rpartition("/")
        return fnmatchcase(self.server.name, server or "*") and fnmatchcase(self.definition.name, tool)


def _by_name(tools: Sequence[ServerTool]) -> dict[str, ServerTool]:
    """The model knows a tool by its own name, or as SERVER_TOOL if several servers have one of that name."""
    counts = Counter(tool.definition.name for tool in tools)
    named: dict[str, ServerTool] = {}
    for tool in tools:
        name = tool.definition.name
        if counts[name] > 1:
            name = f"{tool.server.name}_{name}"
            while name in counts or name in named:
                name += "_"
        named[name] = tool
    return named


class Toolbox:
    """The list of tools is settled by `start`. It opens every prompt, so a change would void the prefix cache."""

    def __init__(self, settings: ToolSettings) -> None:
        """Reads the files, and raises StrataError for a mistake in them. It starts nothing."""
        self.settings = settings
        self.servers = [] if settings.off else read_servers(settings.files)
        self.tools: dict[str, ServerTool] = {}  # by the name that the model knows
        self.awaits_start = bool(self.servers or settings.allowed) and not settings.off
        self._allowed_by_user: set[tuple[str, str]] = set()
        self._connections: dict[str, Connection] = {}
        self._cleanup, self._closing = ExitStack(), threading.Lock()
        self._portal: BlockingPortal

    @property
    def definitions(self) -> list[Tool]:
        return [replace(tool.definition, name=name) for name, tool in self.tools.items()]

    def is_allowed(self, tool: ServerTool) -> bool:
        name = tool.definition.name
        if (tool.server.name, name) in self._allowed_by_user or tool.server.entry.allows(name):
            return True
        return any(map(tool.matches, self.settings.allowed))

    def allow(self, tool: ServerTool) -> None:
        """Until the servers are stopped."""
        self._allowed_by_user.add((tool.server.name, tool.definition.name))

    def _connect(self, server: ServerConfig) -> "Connection":
        from strata_cli.sessions.tools.connection import Connection

        self._connections[server.name] = Connection(server, self._portal)
        return self._connections[server.name]

    def _tools_of(self, server: ServerConfig, reporter: Reporter, check_in: Callable[[], None]) -> list[ServerTool]:
        from strata_cli.sessions.tools.connection import ServerLostError

        connection, tools = self._connections[server.name], []
        for doubt in doubts(server):
            reporter.notice(doubt)
        try:
            definitions = connection.tools(check_in)
        except ServerLostError as error:
            connection.close()
            lost = f"The server {server.name} in {server.file} did not start, so its tools are left out."
            reporter.notice(f"{lost}\n{error}{connection.last_words()}")
            return []
        for tool in (ServerTool(server, each) for each in definitions if server.entry.offers(each.name)):
            if nesting(tool.definition.parameters) > _MAX_SCHEMA_NESTING:
                reporter.notice(f"{tool.label} is left out: its schema nests more than {_MAX_SCHEMA_NESTING} deep.")
            else:
                tools.append(tool)
        return tools

    def _start_servers(self, reporter: Reporter) -> None:
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as on_failure, reporter.task("Starting the MCP servers") as update:
            on_failure.callback(self.close)
            self._portal = self._cleanup.enter_context(start_blocking_portal())
            self._cleanup.callback(self._portal.call, self._portal.stop, True)  # True cancels every connection
            check_in = partial(update, 0)
            for server in self.servers:
                check_in()
                self._connect(server)
            self.tools = _by_name([tool for each in self.servers for tool in self._tools_of(each, reporter, check_in)])
            on_failure.pop_all()

    def start(self, reporter: Reporter) -> None:
        """A server that fails to start is reported, and the others are used."""
        self.awaits_start = False
        if self.servers:
            self._start_servers(reporter)
        if counts := Counter(tool.server.name for tool in self.tools.values()):
            reporter.notice(f"Tools: {', '.join(f'{count} from {server}' for server, count in counts.items())}.")
        for pattern in self.settings.allowed:
            if not any(tool.matches(pattern) for tool in self.tools.values()):
                reporter.notice(f"--allow-tool {pattern} matches no tool. /tools in the chat app lists them.")

    def restart(self, reporter: Reporter) -> None:
        """Reads the files again first."""
        self.servers = read_servers(self.settings.files)
        self.close()
        self.start(reporter)
        if not self.servers:
            reporter.notice(self.describe())

    def call(self, tool: ServerTool, arguments: Json, reporter: Reporter) -> tuple[str, bool]:
        """Returns the result's text, and whether the call failed. A call is never sent twice."""
        from strata_cli.sessions.tools.connection import ServerLostError

        server, connection = tool.server, self._connections[tool.server.name]
        with reporter.task(f"Running {tool.label}") as update:
            check_in = partial(update, 0)
            try:
                if not connection.is_alive(check_in):
                    reporter.notice(f"The server {server.name} had stopped, so it is started again.")
                    connection = self._connect(server)
                return connection.call(tool.definition.name, arguments, check_in)
            except ServerLostError as error:
                connection.close()
                failure = f"The server {server.name} failed during this call. {error}"
                if last_words := connection.last_words():  # for the user alone, since they may hold a secret
                    reporter.notice(f"The server {server.name} failed.{last_words}")
                return failure, True

    def stop(self, reporter: Reporter) -> None:
        self.awaits_start = False
        with reporter.task("Stopping the MCP servers"):
            self.close()
        reporter.notice("The MCP servers are stopped, and the model gets no tools. /tools on starts them again.")

    def describe(self) -> str:
        if self.tools:
            lines = [f"{each.label}: {'allowed' if self.is_allowed(each) else 'asks'}" for each in self.tools.values()]
            return "\n".join(lines)
        files = " or ".join(map(str, self.settings.files or [default_file()]))
        return f"There are no tools. /tools on starts the MCP servers that are listed in {files}."

    def close(self) -> None:
        """Returns once every server has ended, within seconds. Ctrl+C is ignored, or a busy one would live on."""
        self.tools, self._allowed_by_user = {}, set()
        # The lock is there because the user may quit while another thread gives up a start.
        with self._closing, futures.ThreadPoolExecutor(1) as pool:
            ending = pool.submit(self._cleanup.close)
            while not ending.done():
                with suppress(KeyboardInterrupt):
                    futures.wait([ending])
            ending.result()
