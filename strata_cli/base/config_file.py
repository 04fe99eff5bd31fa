"""Reads config.toml as people type it, and checks its keys. settings.py checks the values."""

import dataclasses
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from strata_cli.base.equivalents import advice_for, our_name
from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.folders import config_file
from strata_cli.base.options import ChatOptions, EngineOptions, ServerOptions, option_fields

CONFIG_FORMAT = 1
_MAX_CONFIG_BYTES = 2**16
_FIELDS = {field.name: field for kind in (EngineOptions, ServerOptions, ChatOptions) for field in option_fields(kind)}
_NOT_FOR_ONE_PACK = {
    field.name: scope
    for kind, scope in ((ServerOptions, "the whole server"), (ChatOptions, "every chat"))
    for field in option_fields(kind)
}


@dataclasses.dataclass(frozen=True)
class Config:
    """config.toml, with its keys checked and its values not yet."""

    shared: Mapping[str, Any]
    packs: Mapping[str, Mapping[str, Any]]


def _plain_name(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def nearest_setting(name: str, known: Sequence[str]) -> str | None:
    """Ours for another tool's name, or for a slip of the keys. A looser guess could be one that does something else."""
    if ours := our_name(name):
        return ours if ours in known else None
    return next(iter(get_close_matches(name, known, 1, cutoff=0.85)), None)


def unknown_setting(key: str, where: object, known: Sequence[str]) -> StrataError:
    name = _plain_name(key)
    if nearest := nearest_setting(name, known):
        advice = f"Did you mean {nearest}?"
    else:
        advice = advice_for(name) or "The settings have the names of the flags in `strata serve --help`."
    return StrataError(f"{where} has an unknown setting, {key}.\n{advice}")


def table_heading(pack: str) -> str:
    return f'[packs."{pack}"] of {config_file()}'


def _settings(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = _plain_name(key)
        if isinstance(value, dict):
            raise StrataError(
                f'{where} has a section, [{key}].\nSettings go at the top level, or under [packs."NAME"] for one pack.'
            )
        if name in settings:
            raise StrataError(f"{where} sets {name} twice.\nRemove one of them.")
        if name not in _FIELDS:
            raise unknown_setting(key, where, list(_FIELDS))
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
        packs[name] = _settings(table, table_heading(name))
        for key in packs[name].keys() & _NOT_FOR_ONE_PACK.keys():
            scope = _NOT_FOR_ONE_PACK[key]
            raise StrataError(
                f"{table_heading(name)} sets {key}, which is for {scope}.\nMove it above the first [packs] line."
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
