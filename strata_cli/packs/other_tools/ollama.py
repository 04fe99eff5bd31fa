"""Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, each of which is blobs/sha256-HASH."""

import os
import re
import shlex
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import BaseModel, Field, RootModel

from strata_cli.base.errors import RequestError
from strata_cli.base.progress import Reporter
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.generation_config import check_sampling
from strata_cli.packs.header import Header
from strata_cli.packs.manifest import Role
from strata_cli.packs.other_tools.found import FoundModel, files_under, read_record
from strata_cli.packs.reference import HUB_HOSTS
from strata_cli.packs.tool_names import Tool

_USE_THE_HUB = "Search huggingface.co for the model's name and GGUF, and pack that."
_OWN_HOST, _OWN_NAMESPACE = "registry.ollama.ai", "library"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
_COMPANIONS: tuple[Role, ...] = ("projector", "draft")

# Where Linux's service keeps them, as Ollama's own script, distributions and the snap install it.
_SERVICE_STORES = (
    "usr/share/ollama/.ollama/models",
    "var/lib/ollama/.ollama/models",
    "var/lib/ollama/models",
    "var/lib/ollama",
    "var/snap/ollama/common/models",
)

# Ollama wrote some models under architectures of its own, and others with their encoders in the same file.
_OWN_ARCHITECTURES = ("gptoss", "qwen25vl", "mllama", "deepseekocr", "glmocr", "glm4moelite", "nemotron_h_omni")
_EMBEDDED_TENSORS = ("v.", "mm.", "a.", "mtp.")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None  # a model in Ollama's cloud has none


def _app_setting(reporter: Reporter) -> str:
    """The desktop app's "Model location"."""
    database = platformdirs.user_data_path("Ollama", appauthor=False) / "db.sqlite"
    if not os.path.isfile(database):
        return ""
    # Even a reader makes SQLite create a journal, unless it is told that nothing is writing.
    access = "mode=ro" if os.path.exists(f"{database}-wal") else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?{access}", uri=True)) as connection:
            return next((str(row[0] or "") for row in connection.execute("SELECT models FROM settings")), "")
    except sqlite3.Error as error:
        reporter.notice(f"Can't read Ollama's model location from {database}: {error}. OLLAMA_MODELS can give it.")
        return ""


def service_stores(root: Path) -> list[Path]:
    """Those of Linux's service, which runs as another user, with the variables of its unit."""
    units = root / "etc/systemd/system"
    variables: dict[str, str] = {}
    for unit in (units / "ollama.service", *sorted(units.glob("ollama.service.d/*.conf"))):
        with suppress(OSError, ValueError):  # it is absent, or systemd would ignore the line too
            for line in re.findall(r"^\s*Environment=(.*)", unit.read_text(encoding="utf-8"), re.MULTILINE):
                variables.update(word.partition("=")[::2] for word in shlex.split(line))
    if chosen := variables.get("OLLAMA_MODELS"):
        return [Path(chosen)]
    return [root / store for store in _SERVICE_STORES]


def _stores(reporter: Reporter) -> list[Path]:
    """As in Ollama, the app's setting comes before the variable, and the variable replaces the usual place."""
    stores = [Path(setting)] if (setting := _app_setting(reporter)) else []
    if variable := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [*stores, Path(os.path.abspath(variable))]
    stores.append(Path.home() / ".ollama" / "models")
    return stores + (service_stores(Path("/")) if sys.platform == "linux" else [])


def _listed_name(host: str, namespace: str, model: str, tag: str) -> str:
    """As `ollama list` shows it."""
    if host != _OWN_HOST:
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == _OWN_NAMESPACE else f"{namespace}/{model}:{tag}"


def _title(namespace: str, model: str, tag: str) -> str:
    """A pack's own name outranks all others, so it must not hide a short name or a model of Ollama's library."""
    if tag == "latest" and namespace != _OWN_NAMESPACE:
        return f"{namespace}-{model}"
    return model if tag == "latest" and model.lower() not in SHORT_NAMES else f"{model}-{tag}"


def _problem(blobs: dict[str, list[Path]]) -> str:
    if len(blobs.get("model", ())) != 1:
        return f"Ollama doesn't keep it as one GGUF file.\n{_USE_THE_HUB}"
    if "adapter" in blobs:
        return f"it has a LoRA adapter.\nPass its files instead: {blobs['model'][0]} --lora {blobs['adapter'][0]}"
    return ""


def _parameters(blobs: dict[str, list[Path]], reporter: Reporter) -> dict[str, Any]:
    record = read_record(blobs["params"][0], RootModel[dict[str, Any]], reporter) if "params" in blobs else None
    return record.root if record else {}


def _sampling(parameters: dict[str, Any]) -> dict[str, float]:
    sampling = {}
    for name in _SAMPLING:
        if type(value := parameters.get(name)) in (int, float):
            with suppress(RequestError):  # it is then named among the parameters that are not used
                check_sampling({name: value})
                sampling[name] = parameters[name]
    return sampling


def _unused(blobs: dict[str, list[Path]], other_parameters: list[str]) -> Iterator[str]:
    if "system" in blobs:
        yield f"Its SYSTEM prompt is not applied. `strata chat --system-file {blobs['system'][0]}` gives it to a chat."
    if "messages" in blobs:
        yield "Its MESSAGE lines are not applied."
    if "template" in blobs:
        yield "Its TEMPLATE is in Go's language, so the GGUF's own chat template is used in its place."
    if other_parameters:
        yield f"These of its parameters are not applied: {', '.join(other_parameters)}."


def _model(store: Path, parts: Sequence[str], layers: list[_Layer], reporter: Reporter) -> FoundModel:
    host, namespace, model, tag = parts
    blobs: dict[str, list[Path]] = {}  # by the kind of layer
    hashes = {}
    for layer in layers:
        sha256 = layer.digest[-64:]
        blob = store / "blobs" / f"sha256-{sha256}"
        blobs.setdefault(layer.media_type.rpartition(".")[2], []).append(blob)
        hashes[blob] = sha256
    name, parameters = _listed_name(*parts), _parameters(blobs, reporter)
    sampling = _sampling(parameters)
    return FoundModel(
        Tool.OLLAMA,
        key=name,
        names=(name,),
        path=blobs.get("model", list(hashes))[0],
        title=_title(namespace, model, tag),
        companions=tuple((role, blobs[role][0]) for role in _COMPANIONS if role in blobs),
        repository=f"{namespace}/{model}" if host in HUB_HOSTS else "",
        hashes=hashes,
        sampling=sampling,
        unused=tuple(_unused(blobs, sorted(parameters.keys() - sampling.keys()))),
        problem=_problem(blobs),
    )


def ollama_models(reporter: Reporter) -> Iterator[FoundModel]:
    for store in dict.fromkeys(_stores(reporter)):
        for path in files_under(store / "manifests", 3, reporter):
            parts = path.relative_to(store / "manifests").parts
            manifest = read_record(path, _Manifest, reporter) if len(parts) == 4 else None
            if manifest and manifest.layers:
                yield _model(store, parts, manifest.layers, reporter)


def why_only_ollama_reads(header: Header) -> str:
    """Empty unless the file is known to be in a layout that llama.cpp can't load."""
    has_encoder = any(tensor.name.startswith(_EMBEDDED_TENSORS) for tensor in header.tensors)
    if has_encoder or header.architecture in _OWN_ARCHITECTURES:
        return f"its file is in a layout that only Ollama reads.\n{_USE_THE_HUB}"
    return ""
