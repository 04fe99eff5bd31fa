"""What an entry of mcp.json means on this machine: its variables, its folder and its program."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from strata_cli.base import programs
from strata_cli.base.errors import StrataError
from strata_cli.sessions.tools.config import ServerConfig

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[^${}]+?)(?::-(?P<default>[^${}]*))?\}")


def _value_of(variable: re.Match[str]) -> str:
    name, default = variable["name"], variable["default"]
    known = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~")}
    if (value := known.get(name) or os.environ.get(name) or default) is not None:
        return value
    if name.startswith("input:"):
        raise StrataError(f"Strata doesn't ask for {variable[0]}. Set a variable, and write ${{ITS_NAME}} there.")
    raise StrataError(f"The variable {name} is not set. Set it, or write ${{{name}:-DEFAULT}}.")


def filled_in(text: str) -> str:
    """With ${NAME}, ${env:NAME}, ${NAME:-DEFAULT}, ${workspaceFolder} and ${userHome} replaced."""
    return _VARIABLE.sub(_value_of, text)


def working_folder(server: ServerConfig) -> Path:
    """The file's own folder by default. In the current one, npx or python would run whatever code lies there."""
    folder = server.file.parent / os.path.expanduser(filled_in(server.entry.cwd))
    if not os.path.isdir(folder):
        raise StrataError(f'There is no folder {folder}. Correct its "cwd".')
    return folder


def doubts(server: ServerConfig) -> Iterator[str]:
    """What may not work as it does in the app that the entry was written for."""
    where = f"The server {server.name} in {server.file}"
    if server.ignored_keys:
        yield f"{where} has settings that Strata ignores: {', '.join(server.ignored_keys)}."
    if {".", "./"} & set(server.entry.args) and not server.entry.cwd and server.file.parent != Path.cwd():
        yield f'{where} runs in that file\'s folder, so "." means that. ${{workspaceFolder}} is the current one.'


def find_program(command: str, folder: Path, search_path: str) -> Path:
    """Relative paths start from `folder`."""
    if program := programs.find_program(command, folder, search_path):
        return program
    advice = 'Put its arguments in "args".' if " -" in command else "Install it, or give its whole path."
    raise StrataError(f"There is no program {command}. {advice}")
