"""The findings of `strata doctor`. They name no secret and no home folder, so they can go in a bug report."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import strata_cli
from strata_cli.base.config_file import read_config
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.folders import config_file, data_folder
from strata_cli.base.options import EngineOptions, ServerOptions, option_fields
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import resolve
from strata_cli.base.text import format_size
from strata_cli.chat.chat_model import template_source
from strata_cli.chat.prompt.prompter import format_name_of
from strata_cli.clients.registry import (
    is_other_version,
    is_suspended,
    refuse_if_any_is_hidden,
    running_servers,
    why_unusable,
)
from strata_cli.commands.features import describe_features
from strata_cli.installer.hardware import SetupError, System
from strata_cli.installer.recipes import find_recipes
from strata_cli.llama.parent.isolated import inspect_installation, provision_for, quantize
from strata_cli.packs.idle_settings import idle_settings
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from strata_cli.packs.store import Store
from strata_cli.planning.machine import Installation, processor_name
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.shortage import vram_shortage
from strata_cli.planning.spec import model_spec

_REBUILD = "Run ./setup.sh (START-HERE.bat on Windows) again."


@dataclass(frozen=True)
class Finding:
    topic: str
    fact: str
    fix: str = ""
    broken: bool = False


def _checked(topic: str, examine: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """The doctor is run when something is wrong, so any failure is a finding, and the other checks still run."""
    try:
        yield from examine()
    except (StrataError, SetupError) as error:
        fact, _, fix = str(error).partition("\n")
        yield Finding(topic, fact, fix or (_REBUILD if isinstance(error, EngineError) else ""), broken=True)
    except Exception as error:
        fix = "Check the STRATA_ variables and the folders that they name. If they are right, report this."
        yield Finding(topic, f"can't be checked: {type(error).__name__}: {error}", fix, broken=True)


def _settings() -> Iterator[Finding]:
    yield Finding("Config", f"{config_file()}{'' if config_file().exists() else ' (none)'}")
    for options in (resolve(EngineOptions, {}), resolve(ServerOptions, {})):
        for field in option_fields(options):
            if (value := getattr(options, field.name)) != field.default:
                yield Finding("Setting", f"{field.name} = {'(set)' if field.name == 'api_key' else value}")
    for pack, table in read_config().packs.items():
        yield Finding("Setting", f"{pack}: " + ", ".join(f"{key} = {value}" for key, value in table.items()))
    for notice in idle_settings(Store()):
        fact, _, fix = notice.partition("\n")
        yield Finding("Setting", fact, fix)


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
        yield from _checked("GPU", _unused_gpu)


def _unused_gpu() -> Iterator[Finding]:
    recipes = [recipe for recipe in find_recipes(System.current(), Path(sys.prefix)) if recipe.backend != "CPU"]
    steps = [recipe.obstacle for recipe in recipes if recipe.obstacle]
    if best := next((recipe for recipe in recipes if not recipe.obstacle), None):
        steps.insert(0, f"This machine might use {best.backend}. Run the set-up once with STRATA_GPU={best.wish}.")
    yield Finding("GPU", "none in use", "\n".join(steps))


def _storage() -> Iterator[Finding]:
    folder = data_folder()
    existing = next(parent for parent in (folder, *folder.parents) if parent.exists())
    writable = os.access(existing, os.W_OK) and existing.is_dir()
    fact = f"{folder}, {format_size(shutil.disk_usage(existing).free)} free, {len(Store().names())} packs"
    yield Finding("Data", fact, "" if writable else "Set STRATA_HOME to a folder that you can write to.", not writable)
    for server in running_servers(starting=True):
        is_unusable = is_other_version(server) or is_suspended(server)
        yield Finding("Server", f"{server.model} at {server.url}", why_unusable(server) if is_unusable else "")
    refuse_if_any_is_hidden()


def _model(reference: str | None, options: EngineOptions) -> Iterator[Finding]:
    store = Store()
    pack = Packer(quantize, Reporter()).find(reference) if reference else store.get(store.last_used_name())
    if not isinstance(pack, Pack):
        yield Finding("Model", "none packed" if reference else "none used yet", "Run `strata pack`.")
        return
    spec = model_spec(pack, options)
    types = sorted({tensor.type for tensor in spec.shards.tensors})
    yield Finding("Model", f"{pack.name}, {pack.manifest.architecture}, {format_size(pack.size)}, {' '.join(types)}")
    provision = provision_for(spec)
    yield Finding("Plan", "\n".join(describe_plan(provision.plan)), vram_shortage(spec, provision.plan))
    features = describe_features(spec, provision, format_name_of(template_source(spec, Reporter())))
    yield Finding("It gets", "\n".join(f"{topic}: {fact}" for topic, fact in features.items()))
    if provision.head_problem:
        yield Finding("Draft head", f"skipped: {provision.head_problem}")


def _libraries() -> Iterator[Finding]:
    names = ("llguidance", "textual", "numpy")
    yield Finding("Libraries", ", ".join(f"{name} {metadata.version(name)}" for name in names))


def _findings(reference: str | None) -> Iterator[Finding]:
    yield Finding("Strata", f"{strata_cli.__version__}, Python {platform.python_version()}, {platform.platform()}")
    yield from _checked("Libraries", _libraries)
    settings = list(_checked("Config", _settings))
    yield from settings
    options = EngineOptions() if settings[-1].broken else resolve(EngineOptions, {})
    yield from _checked("Data", _storage)
    yield from _checked("llama.cpp", lambda: _hardware(inspect_installation(options.rpc)))
    yield from _checked("Model", lambda: _model(reference, options))


def diagnose(reference: str | None) -> Iterator[Finding]:
    home = os.path.expanduser("~") + os.sep
    for finding in _findings(reference):
        yield replace(finding, fact=finding.fact.replace(home, "~" + os.sep) if len(home) > 2 else finding.fact)
