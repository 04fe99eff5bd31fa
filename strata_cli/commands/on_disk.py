"""The list of models that other tools keep on this disk."""

from dataclasses import dataclass

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.names import has_pack_from_hub, pack_named
from strata_cli.packs.other_tools.found import FoundModel
from strata_cli.packs.other_tools.search import found_models, models_called
from strata_cli.packs.other_tools.source import source_of
from strata_cli.packs.reference import existing_path
from strata_cli.packs.sources import Source
from strata_cli.packs.store import Store
from strata_cli.packs.tool_names import Tool


@dataclass(frozen=True)
class OnDisk:
    name: str  # what to pass to `strata pack`
    model: FoundModel
    pack: str | None  # the name of its pack, if it has one
    source: Source | None  # None if Strata can't run it
    problem: str = ""


def _name_to_type(model: FoundModel, pack: str | None, models: list[FoundModel], store: Store) -> str:
    """The name that its tool shows, unless that would mean something else."""
    for name in model.names[:2]:
        rivals = [other for other in models_called(name, models) if other.tool is not Tool.HUB_CACHE]
        is_taken = pack_named(name, store) not in (None, pack) or existing_path(name) or name.lower() in SHORT_NAMES
        if model.tool is Tool.HUB_CACHE:
            is_free = not rivals
        else:
            is_free = rivals == [model] and not has_pack_from_hub(name, store)
        if is_free and not is_taken:
            return name
    return model.origin


def models_on_disk(store: Store, reporter: Reporter) -> list[OnDisk]:
    models, packs, listed = found_models(reporter), store.readable(), []
    for model in models:
        pack = next((pack.name for pack in packs if model.is_packed_as(pack)), None)
        name = _name_to_type(model, pack, models, store)
        try:
            listed.append(OnDisk(name, model, pack, source_of(model)))
        except StrataError as error:
            if not model.is_checkpoint:  # the Hub's cache is full of models that have nothing to do with chat
                listed.append(OnDisk(name, model, pack, None, str(error).partition("\n")[0]))
    return listed
