"""llama.cpp's own folder: what it fetched from an address, and from the Hub before it shared the Hub's cache.

Such a file of the Hub's is ORG_REPO_FILE.gguf, and manifest=ORG=REPO=TAG.json says which one `-hf ORG/REPO:TAG` means.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from pydantic import BaseModel, Field

from strata_cli.base.progress import Reporter
from strata_cli.packs.other_tools.found import FoundModel, files_under, read_record, starts_a_model
from strata_cli.packs.shards import model_stem
from strata_cli.packs.tool_names import Tool

_MANIFEST = re.compile(r"manifest=(?P<owner>[^=]+)=(?P<name>[^=]+)=(?P<tag>[^=]+)\.json")


class _File(BaseModel):
    path: str = Field(alias="rfilename")


class _Manifest(BaseModel):
    model: _File = Field(alias="ggufFile")
    projector: _File | None = Field(None, alias="mmprojFile")


def _from_the_hub(path: Path, reporter: Reporter) -> FoundModel | None:
    match = _MANIFEST.fullmatch(path.name)
    if not (match and (manifest := read_record(path, _Manifest, reporter))):
        return None
    repository = f"{match['owner']}/{match['name']}"

    def place_of(file: _File) -> Path:
        return path.parent / re.sub(r"[/\\]", "_", f"{repository}_{file.path}")

    name = f"{repository}:{match['tag']}"
    return FoundModel(
        Tool.LLAMA_CPP,
        key=name,
        names=(name,),
        path=place_of(manifest.model),
        title=model_stem(manifest.model.path.rpartition("/")[2]),
        companions=(("projector", place_of(manifest.projector)),) if manifest.projector else (),
        repository=repository,
    )


def llama_cpp_models(reporter: Reporter) -> Iterator[FoundModel]:
    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    paths = list(files_under(Path(os.path.abspath(os.environ.get("LLAMA_CACHE") or usual)), 0, reporter))
    # A manifest is written before its download, and stays when llama.cpp moves the file to the Hub's cache.
    named = [model for path in paths if (model := _from_the_hub(path, reporter)) and os.path.isfile(model.path)]
    yield from named
    for path in sorted(set(paths) - {model.path for model in named}):
        if starts_a_model(path.name):
            yield FoundModel(Tool.LLAMA_CPP, path.name, (path.name,), path, model_stem(path.name))
