"""Resolves options. Strongest first: a flag, a STRATA_* variable, a pack's table in config.toml, its top level."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, create_model
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from strata_cli.base.addresses import is_loopback
from strata_cli.base.config_file import nearest_setting, read_config, table_heading, unknown_setting
from strata_cli.base.errors import StrataError
from strata_cli.base.folders import config_file
from strata_cli.base.options import ChatOptions, EngineOptions, ServerOptions, option_fields

Options = TypeVar("Options", EngineOptions, ServerOptions, ChatOptions)

_SECRET = "api_key"


class _Variables(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        """An empty variable counts as unset. An empty key is kept, to be refused: it is likely a missing secret."""
        return {name: text for name, text in super().__call__().items() if text or name == _SECRET}


class _Settings(BaseSettings):
    """Orders the sources. The constructor's arguments are the flags, and `pack` names the table of config.toml."""

    model_config = SettingsConfigDict(env_prefix="STRATA_", extra="ignore", validate_default=False)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        config = read_config()
        table = config.packs.get(init_settings().get("pack", ""), {})
        return (
            init_settings,
            _Variables(settings_cls),
            InitSettingsSource(settings_cls, dict(table)),
            InitSettingsSource(settings_cls, dict(config.shared)),
        )


def _tidy(field: dataclasses.Field[Any], value: Any) -> Any:
    """Normalizes a value as the user wrote it, before pydantic checks its type and its bounds."""
    if value is None or field.type is bool:
        return value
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
    check = field.metadata["check"]
    return check(value) if check else value


@cache
def _model(kind: type, base: type[BaseModel]) -> Any:
    """The pydantic model of an options class. Those are plain dataclasses, so `--help` needn't import pydantic."""
    fields: dict[str, Any] = {}
    for field in option_fields(kind):
        rules = Field(**field.metadata["bounds"]), BeforeValidator(partial(_tidy, field))
        fields[field.name] = (Annotated[field.type, *rules], field.default)
    return create_model(kind.__name__, __base__=base, **fields)


def _validated(model: Any, values: Mapping[str, Any], source_of: Callable[[str], str]) -> dict[str, Any]:
    """The options that are set. `source_of` names the place where the user set one."""
    try:
        return dict(model(**values).model_dump(exclude_unset=True))
    except ValidationError as error:
        mistake = error.errors()[0]
        name, value = str(mistake["loc"][0]), mistake["input"]
        reason = mistake["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "used as the API key" if name == _SECRET else repr(str(value) if isinstance(value, Path) else value)
        raise StrataError(f"{source_of(name)} can't be {shown}: {reason}.") from None


def _layered(kind: type[Options], flags: Mapping[str, Any], pack: str = "") -> Options:
    model = _model(cast(type, kind), _Settings)
    variables = _Variables(model)()

    def source_of(name: str) -> str:
        if name in flags:
            return "--" + name.replace("_", "-")
        return f"STRATA_{name.upper()}" if name in variables else f"{name} in {config_file()}"

    values = _validated(model, {**flags, "pack": pack}, source_of)
    if kind is EngineOptions:
        values["given"] = tuple({**flags, **variables})
    return kind(**values)


def _refuse_an_open_server(options: ServerOptions) -> None:
    if not (is_loopback(options.host) or options.api_key or options.no_api_key):
        raise StrataError(
            f"With no key, anyone who can reach {options.host} could use the server.\n"
            "Set STRATA_API_KEY to a secret of your own, or pass --no-api-key if it should be open to all."
        )


def resolve(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """`given` holds the flags; a value of None stands for a flag that was left out."""
    names = [field.name for field in option_fields(kind)]
    for key in given.keys() - set(names):
        raise unknown_setting(key, "The call", names)
    for pack in read_config().packs:
        pack_table(pack)  # a mistake is named now, and not when a server comes to load that pack
    options = _layered(kind, {name: value for name, value in given.items() if value is not None})
    if isinstance(options, ServerOptions):
        _refuse_an_open_server(options)
    return options


def misnamed_variables() -> Iterator[str]:
    """A notice for each STRATA_ variable that seems meant for a setting. Others may be another program's."""
    names = [field.name for kind in (EngineOptions, ServerOptions, ChatOptions) for field in option_fields(kind)]
    for variable, value in sorted(os.environ.items()):
        prefix, _, name = variable.lower().partition("_")
        if prefix == "strata" and value and name not in names and (nearest := nearest_setting(name, names)):
            yield f"The variable {variable} is no setting of Strata's.\nDid you mean STRATA_{nearest.upper()}?"


def chosen(options: EngineOptions) -> dict[str, Any]:
    """The options that were set by a flag, a variable or the caller, and not by config.toml."""
    usual = _layered(EngineOptions, {name: getattr(options, name) for name in options.given})
    values = {field.name: getattr(options, field.name) for field in option_fields(options)}
    return {name: value for name, value in values.items() if name in options.given or value != getattr(usual, name)}


def pack_table(pack: str) -> dict[str, Any]:
    table = read_config().packs.get(pack.lower(), {})
    return _validated(_model(EngineOptions, BaseModel), table, lambda name: f"{name} in {table_heading(pack.lower())}")


def for_pack(options: EngineOptions, pack: str) -> EngineOptions:
    """With that pack's table from config.toml applied."""
    if not pack_table(pack):
        return options
    return dataclasses.replace(_layered(EngineOptions, chosen(options), pack.lower()), given=options.given)
