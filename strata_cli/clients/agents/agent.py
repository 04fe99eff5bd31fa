"""A coding agent, and how it is run against a server without a change to the user's own settings."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from strata_cli.base.errors import StrataError
from strata_cli.clients.registry import RunningServer

WANTED_CONTEXT = 65_536

Invocation = tuple[list[str], dict[str, str]]  # arguments, and variables to add


@dataclass(frozen=True)
class Agent:
    title: str
    program: str
    package: str  # on npm
    least_context: int
    invocation: Callable[[RunningServer, Path, Sequence[str]], Invocation]

    def find(self) -> str:
        if path := shutil.which(self.program):
            return path
        raise StrataError(
            f"{self.title} is not installed: there is no `{self.program}` on the PATH.\n"
            f"Install it with `npm install -g {self.package}`."
        )

    def shortfall(self, server: RunningServer) -> str:
        """What to say if the server's context is too small, and otherwise nothing."""
        if server.context >= self.least_context:
            return ""
        return (
            f"{self.title} needs a context of {self.least_context:,} tokens, and {server.model} has "
            f"{server.context:,}. With less, it compacts its history over and over, or can't start."
        )

    def run(self, server: RunningServer, arguments: Sequence[str]) -> int:
        """Returns the agent's exit status, as a shell would give it."""
        with tempfile.TemporaryDirectory(prefix="strata-launch-") as folder:
            words, variables = self.invocation(server, Path(folder), arguments)
            return _run_in_foreground([self.find(), *words], {**os.environ, **_without_proxy(server), **variables})


def _without_proxy(server: RunningServer) -> dict[str, str]:
    hosts = filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(server.url).hostname))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def _run_in_foreground(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches the agent too, which decides what it means
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            signal.signal(number, lambda received, _: process.send_signal(received))
        status = process.wait()
    return 128 - status if status < 0 else status
