"""From another tool's name for a model, or from a pack that was made of one, to that model as it is now."""

from collections.abc import Iterator
from contextlib import suppress

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.manifest import Pack
from strata_cli.packs.names import choose_among, has_pack_from_hub, packs_of_other_tools
from strata_cli.packs.other_tools.found import FoundModel
from strata_cli.packs.other_tools.search import copies_of, find_model_called, models_called, models_to_search
from strata_cli.packs.other_tools.source import source_of
from strata_cli.packs.reference import parse_hub_reference
from strata_cli.packs.sources import Source
from strata_cli.packs.store import Store
from strata_cli.packs.tool_names import split_tool


def find_in_other_tools(text: str, quant: str | None, store: Store, reporter: Reporter) -> Pack | Source | None:
    """The model that a tool calls `text`, or if no one model has the name now, a pack that was made under it.

    None if the text is no tool's name. A name that means a pack from the Hub keeps that meaning.
    """
    if quant and not split_tool(text)[0] and parse_hub_reference(text):  # only the Hub has other sizes
        return None
    packs = packs_of_other_tools(text, store)
    if not packs and has_pack_from_hub(text, store):
        return None
    if packs and len(models_called(text, models_to_search(text, Reporter()))) != 1:
        return store.require(choose_among(text, [pack.name for pack in packs], store))
    model = find_model_called(text, reporter)
    return source_of(model, quant) if model else None


def present_source(pack: Pack, quant: str | None, reporter: Reporter, *, may_stand: bool) -> Source | None:
    """None if the pack may stand, since its files are there though the tool no longer lists it."""
    origin = pack.manifest.source
    if models := models_called(origin, models_to_search(origin, reporter)):
        return source_of(models[0], quant)
    if may_stand and pack.has_every_file():
        return None
    raise StrataError(
        f"{pack.name} was made from {origin}, which that tool no longer lists.\n"
        f"Download it again there, or run `strata models remove {pack.name}`."
    )


def runnable_copies_of(repository: str) -> Iterator[FoundModel]:
    for model in copies_of(repository, Reporter()):
        with suppress(StrataError):
            source_of(model)
            yield model
