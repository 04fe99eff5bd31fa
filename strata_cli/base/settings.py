"""Resolves options. Strongest first: a flag, a STRATA_* variable, a pack's table in config.toml, its top level."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.folders import config_file
from strata_cli.base.options import EngineOptions, ServerOptions, option_fields

Options = TypeVar("Options", EngineOptions, ServerOptions)

CONFIG_FORMAT = 1
_MAX_CONFIG_BYTES = 2**16
_FIELDS = {field.name: field for kind in (EngineOptions, ServerOptions) for field in option_fields(kind)}
_SERVER_NAMES = {field.name for field in option_fields(ServerOptions)}
_SECRET = "api_key"


@dataclasses.dataclass(frozen=True)
class Config:
    """config.toml, with its keys checked and its values not yet."""

    shared: Mapping[str, Any]
    packs: Mapping[str, Mapping[str, Any]]


def _unknown(key: str, where: object, known: list[str]) -> StrataError:
    nearest = get_close_matches(key.lower().replace("-", "_"), known, 1, cutoff=0)[0]
    return StrataError(f"{where} has an unknown setting, {key}.\nDid you mean {nearest}?")


def _heading(pack: str) -> str:
    return f'[packs."{pack}"] of {config_file()}'


def _settings(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().lstrip("-").replace("-", "_")
        if isinstance(value, dict):
            raise StrataError(
                f'{where} has a section, [{key}].\nSettings go at the top level, or under [packs."NAME"] for one pack.'
            )
        if name in settings:
            raise StrataError(f"{where} sets {name} twice.\nRemove one of them.")
        if name not in _FIELDS:
            raise _unknown(key, where, list(_FIELDS))
        is_path = Path in get_args(_FIELDS[name].type) and isinstance(value, str) and value.strip()
        settings[name] = config_file().parent / os.path.expanduser(value) if is_path else value
    return settings


def _pack_tables(table: Mapping[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """TOML takes the dot of an unquoted [packs.granite-3.1] for one more level, which is joined again here."""
    if own := {key: value for key, value in table.items() if not isinstance(value, dict)}:
        yield name.strip().lower(), own
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _pack_tables(value, f"{name}.{key}" if name else key)


def _packs(tables: Any) -> dict[str, dict[str, Any]]:
    packs: dict[str, dict[str, Any]] = {}
    for name, table in _pack_tables(tables) if isinstance(tables, dict) else [("", {})]:
        if not name:
            raise StrataError(f'{config_file()} has settings for no pack.\nPut them under [packs."NAME"].')
        if name in packs:
            raise StrataError(f"{config_file()} has two tables for {name}.\nJoin them.")
        packs[name] = _settings(table, _heading(name))
        for key in packs[name].keys() & _SERVER_NAMES:
            raise StrataError(
                f"{_heading(name)} sets {key}, which is for the whole server.\nMove it above the first [packs] line."
            )
    return packs


def read_config() -> Config:
    path = config_file()
    if not path.exists():
        return Config({}, {})
    text = read_text(path, _MAX_CONFIG_BYTES).replace("\r", "\n")
    try:
        stored = tomllib.loads(text)
        own = {
            key.strip().lower(): stored.pop(key) for key in list(stored) if key.strip().lower() in ("format", "packs")
        }
        if own.get("format", CONFIG_FORMAT) not in (CONFIG_FORMAT, str(CONFIG_FORMAT)):
            raise StrataError(f"{path} is in a format other than {CONFIG_FORMAT}. Update Strata to use it.")
        return Config(_settings(stored, str(path)), _packs(own.get("packs", {})))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = "Write each line as key = 123 or key = 'text', with straight quotes."
        if "\u00a0" in text:  # as text copied from a web page has
            advice += " The file has no-break spaces: type plain ones in their place."
        raise StrataError(f"{path} is not valid TOML: {error}.\n{advice}") from None


@cache
def _validator(name: str) -> Callable[[Any], Any]:
    field = _FIELDS[name]

    def tidy(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("true and false don't apply here")
        if Path in get_args(field.type) and isinstance(value, str | Path):
            if not str(value).strip():
                raise ValueError("it should name a file")
            return os.path.abspath(os.path.expanduser(value))
        if isinstance(value, int | float) and str in (field.type, *get_args(field.type)):
            value = str(value)
        if isinstance(value, str) and get_origin(field.type) is Literal:
            value = value.strip().lower()
        check = field.metadata.get("check")
        return check(value) if check else value

    shape: Any = Annotated[field.type, Field(**field.metadata["bounds"]), BeforeValidator(tidy)]
    return TypeAdapter(shape).validate_python


def _checked(name: str, value: Any, where: str) -> Any:
    try:
        return _validator(name)(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "used as the API key" if name == _SECRET else repr(str(value) if isinstance(value, Path) else value)
        raise StrataError(f"{where} can't be {shown}: {reason}.") from None


def _pack_options(config: Config, pack: str) -> dict[str, Any]:
    table = config.packs.get(pack, {})
    return {name: _checked(name, value, f"{name} in {_heading(pack)}") for name, value in table.items()}


def resolve(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """`given` holds the flags; a value of None stands for a flag that was left out."""
    names = [field.name for field in option_fields(kind)]
    for key in given.keys() - set(names):
        raise _unknown(key, "The call", names)
    config = read_config()
    for pack in config.packs:
        _pack_options(config, pack)  # a mistake is named now, and not when a server comes to load that pack
    values: dict[str, Any] = {}
    variables = {name.upper(): text for name, text in os.environ.items()}
    for name in names:
        variable = f"STRATA_{name.upper()}"
        if given.get(name) is not None:
            values[name] = _checked(name, given[name], "--" + name.replace("_", "-"))
        # An empty variable counts as unset, except for the key: that is what a missing secret expands to.
        elif variables.get(variable) or (name == _SECRET and variable in variables):
            values[name] = _checked(name, variables[variable], variable)
    stored = {
        name: _checked(name, value, f"{name} in {config_file()}")
        for name, value in config.shared.items()
        if name in names and name not in values
    }
    origins: dict[str, Any] = {"given": tuple(values)} if kind is EngineOptions else {}
    return kind(**stored, **values, **origins)


def chosen(options: EngineOptions) -> dict[str, Any]:
    """The options that were set by a flag, a variable or the caller, and not by config.toml."""
    usual = resolve(EngineOptions, {})
    values = {field.name: getattr(options, field.name) for field in option_fields(options)}
    return {name: value for name, value in values.items() if name in options.given or value != getattr(usual, name)}


def pack_table(pack: str) -> dict[str, Any]:
    return _pack_options(read_config(), pack.lower())


def for_pack(options: EngineOptions, pack: str) -> EngineOptions:
    """With that pack's table from config.toml applied."""
    table = pack_table(pack)
    return dataclasses.replace(options, **table | chosen(options)) if table else options
