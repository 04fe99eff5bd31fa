"""Finding other programs, and starting them so that their arguments arrive as they were given."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from strata_cli.base.errors import StrataError

_LINE_VARIABLE = "_STRATA_BATCH_LINE"
_LONGEST_LINE = 7500  # cmd.exe's limit is 8,191 characters, and the batch file adds some of its own
_PLAIN_WORD = re.compile(r"[A-Za-z0-9_./:@+-]+")


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]  # to add to its environment


def find_program(name: str, folder: Path, search_path: str) -> Path | None:
    """Relative paths start from `folder`. On Windows, shutil.which would look in the current folder first."""
    names = [os.path.expanduser(name)]
    if sys.platform == "win32":
        suffixes = os.environ.get("PATHEXT", ".EXE;.CMD;.BAT").split(";")
        if Path(name).suffix.upper() not in (suffix.upper() for suffix in suffixes if suffix):
            names = [names[0] + suffix for suffix in suffixes if suffix]
    # An empty entry, as a PATH that ends in its separator has, would be `folder` too.
    places = [""] if os.path.dirname(names[0]) else filter(None, search_path.split(os.pathsep))
    candidates = (folder / place.strip('"') / each for place in places for each in names)
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _quoted(word: str) -> str:
    """Inside quotes, cmd.exe leaves text alone. A quote is doubled, since after a backslash it would still end them."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)  # the program halves the backslashes before a quote
    return '"' + escaped.replace('"', '""') + '"'


def as_typed(word: str) -> str:
    """For a command that is shown to the user. On Windows, only double quotes suit both cmd.exe and PowerShell."""
    return _quoted(word) if sys.platform == "win32" else shlex.quote(word)


def batch_command(script: Path, arguments: Sequence[str]) -> Command:
    """Runs a .cmd or .bat file, which is how npm installs programs on Windows.

    Only cmd.exe can run one. It would take & | < > ^ outside quotes as its own, and %NAME% even inside them. But it
    doesn't search a variable's value for more variables, so the whole line is given to it in one.
    """
    advice = "Give that text in a file, or install the program as an .exe."
    if any("\n" in word or "\r" in word for word in arguments):
        raise StrataError(f"{script.name} is a batch file, and Windows can't pass it a line break.\n{advice}")
    line = " ".join([f'"{script}"', *map(_quoted, arguments)])
    if len(line) > _LONGEST_LINE:
        raise StrataError(
            f"{script.name} is a batch file, whose command may have {_LONGEST_LINE:,} characters, "
            f"and this one has {len(line):,}.\n{advice}"
        )
    interpreter = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
    # /d runs no AutoRun command, and /v:off leaves !NAME! alone.
    return Command([interpreter, "/d", "/v:off", "/c", f"%{_LINE_VARIABLE}%"], {_LINE_VARIABLE: line})


def command_for(program: Path, arguments: Sequence[str]) -> Command:
    """Raises StrataError for arguments that can't reach the program unchanged."""
    if sys.platform == "win32" and program.suffix.lower() in (".cmd", ".bat"):
        return batch_command(program, arguments)
    return Command([str(program), *arguments], {})
