"""The places where Codex can be given an address that outranks its `-c` flags."""

import base64
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dotenv import dotenv_values

from strata_cli.base.json_values import Json
from strata_cli.clients.agents.arguments import take_flag
from strata_cli.clients.agents.settings import NO_PROXY_VARIABLES, bypasses_proxy
from strata_cli.clients.agents.user_settings import (
    managed_preferences,
    overruled,
    parse_toml,
    project_folders,
    read_settings_text,
    read_toml,
    table,
)
from strata_cli.clients.registry import RunningServer

ROUTING_KEYS = ("model_provider", "model_providers", "otel")

_SYSTEM_FOLDER = (
    Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"), "OpenAI/Codex") if os.name == "nt" else Path("/etc/codex")
)


def _managed(home: Path) -> Iterator[tuple[object, Json]]:
    for path in (_SYSTEM_FOLDER / "managed_config.toml", _SYSTEM_FOLDER / "requirements.toml"):
        yield path, read_toml(path)
    yield home / "managed_config.toml", read_toml(home / "managed_config.toml")
    for source, preferences in managed_preferences("com.openai.codex").items():
        for key in ("config_toml_base64", "requirements_toml_base64"):
            yield source, parse_toml(base64.b64decode(preferences.get(key, "")).decode(), source)


def _role_files(configs: dict[Path, Json]) -> Iterator[Path]:
    """A subagent's role is a config of its own, on top of the session's."""
    for path, config in configs.items():
        yield from sorted((path.parent / "agents").glob("**/*.toml"))
        for role in table(config, "agents"):
            if isinstance(name := table(config, "agents", role).get("config_file"), str):
                yield path.parent / os.path.expanduser(name)


def _routing_key(config: Json) -> str | None:
    if config.get("model_provider", "strata") != "strata":
        return "model_provider"
    if "strata" in table(config, "model_providers"):
        return "model_providers.strata"
    exporters = ("exporter", "trace_exporter")
    return next((f"otel.{key}" for key in exporters if table(config, "otel").get(key, "none") != "none"), None)


def _refuse_a_proxy(server: RunningServer, path: Path) -> None:
    """Codex's .env replaces the variables that it is started with."""
    variables = dotenv_values(stream=io.StringIO(read_settings_text(path)))
    for name in NO_PROXY_VARIABLES:
        if name in variables and not bypasses_proxy(server, variables[name] or ""):
            raise overruled("Codex", path, name, f"Add the host of {server.url} to that list.")


def refuse_what_outranks_flags(server: RunningServer, arguments: Sequence[str], overrides: Sequence[str]) -> None:
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    _refuse_a_proxy(server, home / ".env")

    profiles = take_flag(arguments, "--profile", "-p")[0]
    projects = project_folders()
    for name in take_flag(arguments, "--cd", "-C")[0]:
        projects += [Path(name).absolute(), *Path(name).absolute().parents]
    paths = [_SYSTEM_FOLDER / "config.toml", home / "config.toml", *(home / f"{name}.config.toml" for name in profiles)]
    configs = {path: read_toml(path) for path in (*paths, *(folder / ".codex/config.toml" for folder in projects))}

    layers = [*_managed(home), *((path, read_toml(path)) for path in _role_files(configs))]
    for override in overrides:
        key, _, value = override.partition("=")
        if key.strip().endswith(".config_file"):
            layers.append((value, read_toml(Path(value.strip(" \"'")))))
    for path, config in configs.items():  # earlier versions keep profiles in config.toml, and rank them above -c
        for name in profiles or [str(config.get("profile"))]:
            layers.append((f"The profile {name} in {path}", table(config, "profiles", name)))
    for source, layer in layers:
        if routing_key := _routing_key(layer):
            raise overruled("Codex", source, routing_key)
