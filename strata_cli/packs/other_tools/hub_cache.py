"""The Hub's cache, which llama.cpp shares: models--ORG--REPO/snapshots/COMMIT holds what was fetched of a commit."""

import os
from collections.abc import Iterator
from pathlib import Path

from strata_cli.base.progress import Reporter
from strata_cli.packs.local_gguf import companions_in
from strata_cli.packs.other_tools.found import FoundModel, files_under, starts_a_model
from strata_cli.packs.quants import quant_of
from strata_cli.packs.shards import model_stem
from strata_cli.packs.tool_names import Tool


def hub_caches() -> list[Path]:
    """The Hub's own, and the one that llama.cpp keeps in the same layout if LLAMA_CACHE is set."""
    from huggingface_hub import constants

    places = filter(None, (constants.HF_HUB_CACHE, os.environ.get("LLAMA_CACHE")))
    return list(dict.fromkeys(Path(os.path.abspath(place)) for place in places))


def snapshots_of(repository: str) -> list[Path]:
    """The newest first."""
    folder = f"models--{repository.replace('/', '--')}"
    snapshots = [path for cache in hub_caches() for path in (cache / folder).glob("snapshots/*") if os.path.isdir(path)]
    return sorted(snapshots, key=os.path.getmtime, reverse=True)


def _models_in(snapshot: Path, repository: str, reporter: Reporter) -> Iterator[FoundModel]:
    paths = [path.relative_to(snapshot).as_posix() for path in files_under(snapshot, 2, reporter)]
    quants = {path: quant_of(path) for path in paths if starts_a_model(path)}
    name = repository.partition("/")[2]
    for path, quant in quants.items():
        size = quant if list(quants.values()).count(quant) == 1 else model_stem(Path(path).name)
        key, title = f"{repository}:{size}", f"{name.lower().removesuffix('-gguf')}-{size}"
        names = tuple(dict.fromkeys([key, key.replace(":UD-", ":")]))  # llama.cpp leaves that out
        yield FoundModel(Tool.HUB_CACHE, key, names, snapshot / path, title, companions_in(snapshot), repository)
    if not quants and "config.json" in paths and any(path.endswith(".safetensors") for path in paths):
        yield FoundModel(Tool.HUB_CACHE, repository, (repository,), snapshot, name, repository=repository)


def hub_cache_models(reporter: Reporter) -> Iterator[FoundModel]:
    folders = {folder.name for cache in hub_caches() for folder in cache.glob("models--*--*")}
    for folder in sorted(folders):
        repository = folder.removeprefix("models--").replace("--", "/", 1)
        for snapshot in snapshots_of(repository):
            yield from _models_in(snapshot, repository, reporter)
