"""The findings of `strata doctor`. They name no secret and no home folder, so they can go in a bug report."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from importlib import metadata
from pathlib import Path

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.folders import config_file, data_folder
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import resolve
from strata_cli.base.text import format_size
from strata_cli.installer.hardware import System, choose_accelerator
from strata_cli.llama.isolated import measured_plan, quantize, run_isolated
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from strata_cli.packs.store import Store
from strata_cli.planning.machine import Installation, processor_name
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.spec import model_spec
from strata_cli.server.registry import running_servers

_REBUILD = "Run ./setup.sh (START-HERE.bat on Windows) again."


@dataclass(frozen=True)
class Finding:
    topic: str
    fact: str
    fix: str = ""
    broken: bool = False


def _failure(topic: str, error: StrataError) -> Finding:
    fact, _, fix = str(error).partition("\n")
    return Finding(topic, fact, fix or _REBUILD, broken=True)


def _settings() -> Iterator[Finding]:
    yield Finding("Config", f"{config_file()}{'' if config_file().exists() else ' (none)'}")
    for options in (resolve(EngineOptions, {}), resolve(ServerOptions, {})):
        for field in fields(options):
            if (value := getattr(options, field.name)) != field.default:
                yield Finding("Setting", f"{field.name} = {'(set)' if field.name == 'api_key' else value}")


def _hardware(found: Installation) -> Iterator[Finding]:
    machine = found.machine
    yield Finding("Processor", f"{processor_name()}, {machine.cores} cores, {format_size(machine.ram)} of RAM free")
    yield Finding("llama.cpp", f"{found.llama_version}, with {', '.join(found.backends)}\n{found.features}")
    if found.kernels_problem:
        yield Finding("Kernels", f"can't be used: {found.kernels_problem}", _REBUILD, broken=True)
    else:
        yield Finding("Kernels", found.kernels)
    for gpu in machine.gpus:
        yield Finding("GPU", f"{gpu.name}, {gpu.description}, {format_size(gpu.free)} free of {format_size(gpu.total)}")
    if not machine.gpus:
        choice = choose_accelerator(System.current())
        fix = choice.notice or (f"This machine could use {choice.name}. {_REBUILD}" if choice.name != "CPU" else "")
        yield Finding("GPU", "none in use", fix)


def _storage() -> Iterator[Finding]:
    folder = data_folder()
    existing = next(parent for parent in (folder, *folder.parents) if parent.exists())
    writable = os.access(existing, os.W_OK) and existing.is_dir()
    fact = f"{folder}, {format_size(shutil.disk_usage(existing).free)} free, {len(Store().names())} packs"
    yield Finding("Data", fact, "" if writable else "Set STRATA_HOME to a folder that you can write to.", not writable)
    for server in running_servers():
        yield Finding("Server", f"{server.model} at {server.url}")


def _model(reference: str | None, found: Installation, options: EngineOptions) -> Iterator[Finding]:
    store = Store()
    pack = Packer(quantize, Reporter()).find(reference) if reference else store.get(store.last_used_name())
    if not isinstance(pack, Pack):
        yield Finding("Model", "none packed" if reference else "none used yet", "Run `strata pack`.")
        return
    spec = model_spec(pack, options)
    types = sorted({tensor.type for tensor in spec.shards.tensors})
    yield Finding("Model", f"{pack.name}, {pack.manifest.architecture}, {format_size(pack.size)}, {' '.join(types)}")
    yield Finding("Plan", "\n".join(describe_plan(measured_plan(spec))))


def _checked(topic: str, examine: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from examine()
    except StrataError as error:
        yield _failure(topic, error)


def _findings(reference: str | None) -> Iterator[Finding]:
    yield Finding("Strata", f"{strata_cli.__version__}, Python {platform.python_version()}, {platform.platform()}")
    yield Finding(
        "Libraries", ", ".join(f"{name} {metadata.version(name)}" for name in ("llguidance", "textual", "numpy"))
    )
    settings = list(_checked("Config", _settings))
    yield from settings
    options = EngineOptions() if settings[-1].broken else resolve(EngineOptions, {})
    yield from _checked("Data", _storage)
    found: Installation = run_isolated("starting", "inspect", options.rpc)
    yield from _hardware(found)
    yield from _checked("Model", lambda: _model(reference, found, options))


def diagnose(reference: str | None) -> Iterator[Finding]:
    home = str(Path.home()) + os.sep
    for finding in _checked("llama.cpp", lambda: _findings(reference)):
        yield replace(finding, fact=finding.fact.replace(home, "~" + os.sep) if len(home) > 2 else finding.fact)
