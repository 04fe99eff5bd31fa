"""Reads the `mcpServers` JSON that other apps use, as people save it."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.folders import config_file
from strata_cli.base.json_values import Json, as_strict_json
from strata_cli.base.text import encodable_json

_MAX_FILE_BYTES = 16 * 10**6  # some apps keep their history in the same file
_MAX_SERVERS = 100
_LONGEST_TIMEOUT = 3600  # seconds. Apps differ on the unit, so a larger number is taken as milliseconds.

_MISREAD_WINDOWS_PATH = re.compile(r"[A-Za-z]:(?:[\b\f\n\r\t]|\\[^\b\f\n\r\t]*[\b\f\n\r\t])")
_BACKSLASH_ADVICE = r"In a Windows path, write each \ as \\ or as /."
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


def _plain_key(key: str) -> str:
    """The same for autoApprove, auto_approve and auto-approve."""
    return re.sub(r"[\s_-]", "", key).lower()


class ServerEntry(BaseModel):
    """What the file says of one server, with its ${VARIABLES} not yet filled in."""

    model_config = ConfigDict(extra="allow", alias_generator=_plain_key, coerce_numbers_to_str=True, defer_build=True)

    type: Literal["", "stdio", "http", "streamablehttp", "sse"] = Field(
        "", validation_alias=AliasChoices("type", "transport", "transporttype")
    )
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = Field("", validation_alias=AliasChoices("url", "serverurl", "httpurl"))
    headers: dict[str, str] = {}
    timeout: float = Field(120, gt=0, le=10**9)
    disabled: bool = False
    enabled: bool = True
    auto_approve: list[str] = []
    always_allow: list[str] = []
    disabled_tools: list[str] = []
    exclude_tools: list[str] = []
    include_tools: list[str] | None = None
    description: str = ""

    @field_validator("type", mode="before")
    @classmethod
    def _in_one_spelling(cls, value: Any) -> Any:
        return _plain_key(value) if isinstance(value, str) else value

    @field_validator("env", mode="before")
    @classmethod
    def _with_switches_as_text(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: json.dumps(item) if isinstance(item, bool) else item for name, item in value.items()}

    @property
    def timeout_seconds(self) -> float:
        return self.timeout if self.timeout <= _LONGEST_TIMEOUT else self.timeout / 1000

    def offers(self, tool: str) -> bool:
        is_included = self.include_tools is None or tool in self.include_tools
        return is_included and tool not in (*self.disabled_tools, *self.exclude_tools)

    def allows(self, tool: str) -> bool:
        return tool in (*self.auto_approve, *self.always_allow)


@dataclass(frozen=True)
class ServerConfig:
    name: str
    file: Path
    entry: ServerEntry = field(repr=False)  # it may hold secrets
    ignored_keys: Sequence[str] = ()


def default_file() -> Path:
    return config_file().with_name("mcp.json")


def _syntax_advice(error: json.JSONDecodeError) -> str:
    culprit = error.doc[error.pos : error.pos + 1]
    if "\\" in error.doc[max(error.pos - 1, 0) : error.pos + 1]:
        return _BACKSLASH_ADVICE
    if culprit == "`":
        return "Remove the lines of backticks around it."
    if not error.doc.strip():
        return f"It is empty. Delete it, or make it look like {_EXAMPLE}."
    if culprit and culprit in "'‘’“”„":
        return 'Use straight double quotes: ".'
    return f"Check the commas, quotes and brackets there. The whole file should look like {_EXAMPLE}."


def _read_json(path: Path) -> Any:
    def without_repeats(members: list[tuple[str, Any]]) -> Json:
        found: Json = {}
        for key, value in members:
            if key in found:
                raise StrataError(f'{path} has "{key[:80]}" twice in one object.\nRemove or rename one of them.')
            found[key] = value
        return found

    strict = as_strict_json(read_text(path, _MAX_FILE_BYTES).replace("\r", "\n"))
    try:
        return encodable_json(json.loads(strict, object_pairs_hook=without_repeats))
    except json.JSONDecodeError as error:
        place = f"at line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at")
        raise StrataError(f"{path} is not valid JSON {place}: {cause}.\n{_syntax_advice(error)}") from None
    except (RecursionError, ValueError):
        raise StrataError(
            f"{path} nests too deeply, or has too long a number.\nCheck that it is the right file."
        ) from None


def _server(name: str, given: Any, path: Path) -> ServerConfig:
    where = f'The server "{name[:80]}" in {path}'
    if not isinstance(given, dict):
        raise StrataError(f"{where} is not an object.\nThe file should look like {_EXAMPLE}.")
    spellings = {_plain_key(key): key for key in given}
    try:
        entry = ServerEntry.model_validate({_plain_key(key): item for key, item in given.items() if item is not None})
    except ValidationError as error:
        mistake = error.errors()[0]
        reason = mistake["msg"].replace("Input should", "it should").replace("'', ", "")
        raise StrataError(
            f'{where} has a wrong "{spellings[str(mistake["loc"][0])]}": {reason}.\nCorrect it.'
        ) from None
    if any(_MISREAD_WINDOWS_PATH.match(text) for text in (entry.command, entry.cwd, *entry.args, *entry.env.values())):
        raise StrataError(f"{where} has a path in which JSON reads \\n, \\t or the like.\n{_BACKSLASH_ADVICE}")
    if entry.enabled and not entry.disabled and bool(entry.command) == bool(entry.url):
        raise StrataError(f'{where} needs either a "command" or a "url".\nGive it one of them.')
    return ServerConfig(name, path, entry, [spellings[key] for key in entry.model_extra or ()])


def _servers_in(path: Path) -> list[ServerConfig]:
    stored = _read_json(path)
    members = stored.items() if isinstance(stored, dict) else ()
    tables = [table for key, table in members if _plain_key(key) in ("mcpservers", "servers")]
    if len(tables) != 1 or not isinstance(tables[0], dict):
        raise StrataError(f'{path} needs one object called "mcpServers".\nThe file should look like {_EXAMPLE}.')
    if len(tables[0]) > _MAX_SERVERS:
        raise StrataError(f"{path} has more than the limit of {_MAX_SERVERS} servers.\nList fewer.")
    return [_server(name, given, path) for name, given in tables[0].items()]


def read_servers(files: Sequence[Path]) -> list[ServerConfig]:
    """The enabled servers of those files, or else of the user's own mcp.json. The current folder is never searched."""
    paths = [Path(os.path.abspath(os.path.expanduser(file))) for file in files]
    if not paths and os.path.lexists(default_file()):
        paths = [default_file()]
    servers: dict[str, ServerConfig] = {}
    for path in dict.fromkeys(paths):
        for server in _servers_in(path):
            if server.entry.disabled or not server.entry.enabled:
                continue
            if other := servers.get(server.name):
                raise StrataError(f'Both {other.file} and {path} have a server "{server.name}".\nRename one of them.')
            servers[server.name] = server
    return list(servers.values())
