"""Resolves options: a flag beats a STRATA_* variable, which beats config.toml, which beats the default."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BeforeValidator, Field, ValidationError, create_model
from pydantic_settings import BaseSettings, SettingsConfigDict

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.folders import config_file
from strata_cli.base.options import EngineOptions, ServerOptions

Options = TypeVar("Options", EngineOptions, ServerOptions)

CONFIG_FORMAT = 1
_MAX_CONFIG_BYTES = 2**16
_FIELDS = {field.name: field for kind in (EngineOptions, ServerOptions) for field in dataclasses.fields(kind)}


def _unknown(key: str, where: object, known: list[str]) -> StrataError:
    nearest = get_close_matches(key.lower().replace("-", "_"), known, 1, cutoff=0)[0]
    return StrataError(f"{where} has an unknown setting, {key}.\nDid you mean {nearest}?")


def read_config() -> dict[str, Any]:
    path = config_file()
    if not path.exists():
        return {}
    try:
        stored = tomllib.loads(read_text(path, _MAX_CONFIG_BYTES).replace("\r", "\n"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StrataError(
            f"{path} is not valid TOML: {error}.\nWrite each line as key = 123 or key = 'text', with straight quotes."
        ) from None
    config: dict[str, Any] = {}
    for key, value in stored.items():
        name = key.strip().lower().lstrip("-").replace("-", "_")
        if isinstance(value, dict):
            raise StrataError(f"{path} has a section, [{key}].\nRemove that line: all settings go at the top level.")
        if name in config:
            raise StrataError(f"{path} sets {name} twice.\nRemove one of them.")
        if name not in _FIELDS and name != "format":
            raise _unknown(key, path, list(_FIELDS))
        is_path = name != "format" and Path in get_args(_FIELDS[name].type) and isinstance(value, str)
        config[name] = path.parent / os.path.expanduser(value) if is_path else value
    if config.pop("format", CONFIG_FORMAT) != CONFIG_FORMAT:
        raise StrataError(f"{path} is in a format other than {CONFIG_FORMAT}. Update Strata to use it.")
    return config


def _annotation(field: dataclasses.Field[Any]) -> Any:
    def tidy(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("true and false don't apply here")
        if value is not None and Path in get_args(field.type):
            return os.path.abspath(os.path.expanduser(value)) if isinstance(value, str | Path) else value
        if isinstance(value, int | float) and str in (field.type, *get_args(field.type)):
            value = str(value)
        if isinstance(value, str) and get_origin(field.type) is Literal:
            value = value.strip().lower()
        check = field.metadata.get("check")
        return check(value) if check and value is not None else value

    return Annotated[field.type, Field(**field.metadata["bounds"]), BeforeValidator(tidy)]


class _FromEnvironment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STRATA_", env_ignore_empty=True, extra="ignore")


def _variable(name: str) -> str:
    return f"STRATA_{name.upper()}"


def resolve(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """`given` holds the flags; a value of None stands for a flag that was left out."""
    names = [field.name for field in dataclasses.fields(kind)]
    for key in given.keys() - set(names):
        raise _unknown(key, "The call", names)
    flags = {name: value for name, value in given.items() if value is not None}
    stored = {name: value for name, value in read_config().items() if not os.environ.get(_variable(name))}
    fields: dict[str, Any] = {field.name: (_annotation(field), field.default) for field in dataclasses.fields(kind)}
    try:
        return kind(**dict(create_model("Settings", __base__=_FromEnvironment, **fields)(**stored | flags)))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        variable = _variable(name)
        if name in flags:
            where = "--" + name.replace("_", "-")
        else:
            where = variable if os.environ.get(variable) else f"{name} in {config_file()}"
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise StrataError(f"{where} can't be {problem['input']!r}: {reason}.") from None
