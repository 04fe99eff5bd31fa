"""LM Studio's store: PUBLISHER/REPOSITORY/FILE.gguf under its models folder, with the models' names in an index."""

import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.progress import Reporter
from strata_cli.packs.local_gguf import companions_in
from strata_cli.packs.other_tools.found import FoundModel, files_under, read_record, starts_a_model
from strata_cli.packs.quants import quant_of
from strata_cli.packs.shards import model_stem
from strata_cli.packs.tool_names import Tool


class _Settings(BaseModel):
    models_folder: str | None = Field(None, alias="downloadsFolder")


class _Virtual(BaseModel):
    path: str | None = Field(None, alias="concreteModelIndexedModelIdentifier")


class _Entry(BaseModel):
    name: str | None = Field(None, alias="defaultIdentifier")
    path: str | None = Field(None, alias="indexedModelIdentifier")  # inside the models folder
    virtual: _Virtual | None = None  # a name from LM Studio's catalogue, such as qwen/qwen3-8b, for another's file


class _Index(BaseModel):
    models: list[_Entry]


def _home(reporter: Reporter) -> Path:
    if chosen := os.environ.get("STRATA_LM_STUDIO_HOME"):
        return Path(chosen).expanduser().absolute()
    pointer = Path.home() / ".lmstudio-home-pointer"
    try:
        if os.path.isfile(pointer) and (place := read_text(pointer, 4096).strip().strip('"')):
            return Path.home() / place
    except StrataError as error:
        reporter.notice(str(error))
    earlier = Path.home() / ".cache" / "lm-studio"
    return earlier if os.path.isdir(earlier) else Path.home() / ".lmstudio"


def _indexed_names(home: Path, reporter: Reporter) -> dict[str, list[str]]:
    """By the file's path in lower case. The catalogue's names come first, and of those the shortest."""
    index = read_record(home / ".internal" / "model-index-cache.json", _Index, reporter)
    names: dict[str, list[str]] = {}
    for entry in sorted(index.models if index else (), key=lambda entry: (not entry.virtual, len(entry.name or ""))):
        path = entry.virtual.path if entry.virtual else entry.path
        if path and entry.name:
            names.setdefault(path.replace("\\", "/").lower(), []).append(entry.name)
    return names


def lm_studio_models(reporter: Reporter) -> Iterator[FoundModel]:
    home = _home(reporter)
    settings = read_record(home / "settings.json", _Settings, reporter)
    folder = home / ((settings and settings.models_folder) or "models")
    indexed = _indexed_names(home, reporter)
    for path in files_under(folder, 3, reporter):
        parts = path.relative_to(folder).parts
        if len(parts) < 3 or not starts_a_model("/".join(parts[2:])):
            continue
        publisher, repository, key = parts[0], parts[1], "/".join(parts)
        # A file that the index doesn't list yet gets the name that LM Studio usually gives.
        names = indexed.get(key.lower()) or [repository.lower().removesuffix("-gguf")]
        sized = [f"{name}@{quant_of(path.name).lower()}" for name in names if "@" not in name]
        yield FoundModel(
            Tool.LM_STUDIO,
            key=key,
            names=tuple(dict.fromkeys([*names, *sized, key])),
            path=path,
            title=model_stem(path.name),
            companions=companions_in(folder / publisher / repository),
            repository=f"{publisher}/{repository}",
        )
