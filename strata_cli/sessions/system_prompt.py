"""A system prompt, given as text or in a file."""

import os
import re
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.folders import config_file
from strata_cli.base.options import ChatOptions
from strata_cli.base.settings import resolve

_MAX_BYTES = 4 * 10**6
# A word with no spaces and one of these suffixes. Only ASCII, or a Chinese sentence that ends in .txt would match.
_FILE_NAME = re.compile(r"[\w.~:/\\-]+\.(txt|md|prompt)", re.IGNORECASE | re.ASCII)


def named_file(text: str, folder: Path = Path()) -> Path | None:
    """The file that `text` names, if there is one, or if it is plainly a file's name, such as a mistyped notes.txt."""
    name = text.strip().strip("'\"").removeprefix("@")
    path = folder / os.path.expanduser(name) if "\0" not in name else folder
    exists = os.path.exists(path) and not os.path.isdir(path)
    return path if exists or _FILE_NAME.fullmatch(name) else None


def read_system_prompt(path: Path) -> str:
    if text := read_text(Path(os.path.expanduser(path)), _MAX_BYTES).strip():
        return text
    raise StrataError(f"{path} is empty, so there would be no system prompt. Check that it is the right file.")


def _chosen(options: ChatOptions, text_name: str, file_name: str, folder: Path) -> str | None:
    """A file's name given as text is refused, not read: a script may be passing on someone else's words."""
    if options.system is not None and options.system_file:
        raise StrataError(f"Both {text_name} and {file_name} give a system prompt.\nLeave one of them out.")
    if options.system and named_file(options.system, folder):
        raise StrataError(
            f"{text_name} takes the prompt itself, and {options.system} is a file's name.\n"
            f"To send what the file holds, give it as {file_name}."
        )
    return read_system_prompt(options.system_file) if options.system_file else options.system


def flagged_system_prompt(text: str | None, file: Path | None) -> str | None:
    return _chosen(ChatOptions(text, file), "--system", "--system-file", Path())


def configured_system_prompt() -> str:
    """From a variable, in either form, or else from config.toml."""
    options = resolve(ChatOptions, {})
    has_text, has_file = (bool(os.environ.get(name)) for name in ("STRATA_SYSTEM", "STRATA_SYSTEM_FILE"))
    if has_text or has_file:
        options = ChatOptions(options.system if has_text else None, options.system_file if has_file else None)
    return _chosen(options, "`system` in your settings", "`system_file`", config_file().parent) or ""
