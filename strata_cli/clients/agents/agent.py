"""A coding agent, and how it is run against a server without a change to the user's own settings."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.programs import Command, command_for, find_program
from strata_cli.clients.agents.arguments import find_any
from strata_cli.clients.agents.settings import without_proxy
from strata_cli.clients.registry import RunningServer

WANTED_CONTEXT = 65_536


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    variables: dict[str, str]  # added to the user's; an empty one is removed


@dataclass(frozen=True)
class Agent:
    title: str
    program: str
    install: str  # the command
    least_context: int
    # Is given the server, a private folder that lasts while the agent runs, and the user's arguments.
    # Raises StrataError if it can't be sure that the prompts go to that server.
    invocation: Callable[[RunningServer, Path, Sequence[str]], Invocation]
    refused: tuple[str, ...] = ()  # flags and subcommands that hand the work to another model or process

    def command(self, arguments: Sequence[str]) -> Command:
        """Raises StrataError if the agent is not installed, or can't be given those arguments."""
        if path := find_program(self.program, Path.cwd(), os.environ.get("PATH", os.defpath)):
            return command_for(path, arguments)
        raise StrataError(
            f"{self.title} is not installed: there is no `{self.program}` on the PATH.\n"
            f"Install it with `{self.install}`."
        )

    def check_arguments(self, arguments: Sequence[str]) -> None:
        if word := find_any(arguments, self.refused):
            raise StrataError(
                f"With `{word}`, {self.title} might send prompts somewhere other than Strata.\n"
                f"Leave it out, or run `{self.program}` yourself."
            )

    def shortfall(self, server: RunningServer) -> str:
        """What to say if the server's context is too small, and otherwise nothing."""
        if server.context >= self.least_context:
            return ""
        return (
            f"{self.title} needs a context of {self.least_context:,} tokens, and {server.model} has "
            f"{server.context:,}. With less, it compacts its history over and over, or can't start."
        )

    @contextmanager
    def prepared(self, server: RunningServer, arguments: Sequence[str]) -> Iterator[Callable[[], int]]:
        """Yields a function that runs the agent, and returns its exit status as a shell would give it."""
        self.check_arguments(arguments)
        # On Windows, a process that the agent leaves running may still have a file there open.
        with tempfile.TemporaryDirectory(prefix="strata-launch-", ignore_cleanup_errors=True) as folder:
            invocation = self.invocation(server, Path(folder), arguments)
            yield lambda: _run_in_foreground(
                self.command(invocation.arguments), without_proxy(server) | invocation.variables
            )


def environment_with(variables: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in variables}
    return kept | {name: value for name, value in variables.items() if value}


def _run_in_foreground(command: Command, variables: dict[str, str]) -> int:
    with subprocess.Popen(command.words, env=environment_with(variables | command.variables)) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches the agent too, which decides what it means
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            signal.signal(number, lambda received, _: process.send_signal(received))
        status = process.wait()
    return 128 - status if status < 0 else status
