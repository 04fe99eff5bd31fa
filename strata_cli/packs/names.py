"""What a model's name means, for requests and commands alike. It reads only the store, and never the network.

`NAME:latest` is NAME, and letter case matters only in a path. A name is tried, in this order, as:

1. a pack's own name;
2. the name that another tool gives a pack's model, written in full;
3. the short name, repository or absolute path that a pack was made from, with `:QUANT` to choose among several;
4. another tool's name without its `:latest`;
5. another size of such a tool's model, or the name or source of a pack that was removed or renamed, which are errors.
"""

import os
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.manifest import Pack
from strata_cli.packs.moves import successor_of
from strata_cli.packs.reference import HubReference, existing_path, parse_hub_reference, unknown_name_advice
from strata_cli.packs.store import Store
from strata_cli.packs.tool_names import family_of, spellings, split_tool

_LONGEST_NAME = 4096  # as a path may be
_CATALOGUED = {repository.lower() for repository in SHORT_NAMES.values()}


class UnavailableModelError(StrataError):
    """A name that means a model which can't answer. No other model may answer in its place."""


def resolve_name(text: str, store: Store) -> str | None:
    """The name of the pack that answers to `text`, or None if it means nothing here, as an agent's own name does."""
    packs = names_meant(text, store)
    if not packs:
        return None
    name = choose_among(text, packs, store)
    return successor_of(name, store) or name


def require_name(text: str, store: Store) -> str:
    """For a command that acts on a pack itself. It makes no choice among several, and doesn't follow a moved file."""
    names = _typed_names(text, store)
    if len(names) > 1:
        raise _ambiguous(text, names)
    return names[0]


def require_answering_name(text: str, store: Store) -> str:
    """As `resolve_name`, for a command: a path may be relative, and a name that means nothing is an error."""
    name = choose_among(text, _typed_names(text, store), store)
    return successor_of(name, store) or name


def _typed_names(text: str, store: Store) -> list[str]:
    path = None if pack_named(text, store) else existing_path(text)
    if names := (path and names_meant(str(path), store)) or names_meant(text, store):
        return names
    raise StrataError(f"There is no pack called {text}.\n{unknown_name_advice(text, store.names())}")


def _without_tag(text: str) -> str:
    name = text.strip()
    return name[: -len(":latest")] if name.lower().endswith(":latest") else name


def pack_named(text: str, store: Store) -> str | None:
    """The pack whose own name this is."""
    name = _without_tag(text).lower()
    return name if store.has(name) else None


def former_names(store: Store) -> frozenset[str]:
    """Packs whose file has moved and been packed again. They answer as the new pack, so a listing leaves them out."""
    return frozenset(name for name in store.names() if successor_of(name, store))


def names_meant(text: str, store: Store) -> list[str]:
    """Every pack that `text` may mean. Raises UnavailableModelError if it means a model that has none."""
    name = _without_tag(text)
    if not name or len(name) > _LONGEST_NAME:
        return []
    if store.has(name):
        return [name.lower()]
    if os.path.isabs(name):
        packs = _packs_at(Path(os.path.normpath(name)), store)
    else:
        packs = packs_of_other_tools(text, store)
        if not packs and (reference := _hub_reference(name)):
            packs = _packs_of_repository(name, reference, store)
        if not packs:
            _refuse_another_size(name, store)
    if not packs and store.once_had(name):
        raise _removed(name, store)
    return [pack.name for pack in packs]


def packs_of_other_tools(text: str, store: Store) -> list[Pack]:
    """The packs whose model another tool calls `text`, unless the text is rather the short name of a pack."""
    tool, name = split_tool(text)
    packs = [pack for pack in store.readable() if tool in (None, split_tool(pack.manifest.source)[0])]
    in_full, without_tag = (
        [pack for pack in packs if spelling in map(str.lower, pack.manifest.tool_names)] for spelling in spellings(name)
    )
    return in_full or ([] if without_tag and has_pack_from_hub(text, store) else without_tag)


def has_pack_from_hub(text: str, store: Store) -> bool:
    reference = _hub_reference(text)
    return bool(reference and packs_of_reference(reference, store))


def names_held_by_others(pack: Pack, store: Store) -> dict[str, str]:
    """Those of its tool's names that are other packs' own, with those packs."""
    holders = {name: pack_named(name, store) for name in pack.manifest.tool_names}
    return {name: holder for name, holder in holders.items() if holder and holder != pack.name}


def renamed_to(name: str, store: Store) -> str | None:
    return next((pack.name for pack in store.readable() if name.lower() in pack.manifest.renamed_from), None)


def _refuse_another_size(text: str, store: Store) -> None:
    family = family_of(split_tool(text)[1])
    if others := [pack for pack in store.readable() if family in map(family_of, pack.manifest.tool_names)]:
        raise _only_others(text, others)


def choose_among(text: str, names: list[str], store: Store) -> str:
    """The pack last used, or else the first if all have the same source and quantization. Otherwise it raises."""
    if len(names) == 1:
        return names[0]
    if (last := store.last_used_name()) in names:
        return last
    manifests = [store.require(name).manifest for name in names]
    if len({(manifest.source, manifest.quant, manifest.revision) for manifest in manifests}) > 1:
        raise _ambiguous(text, names)
    return names[0]


def packs_made_from(origin: str, quant: str | None, store: Store) -> list[Pack]:
    """`origin` is a repository or an absolute path. With no `quant`, any will do."""

    def fits(pack: Pack) -> bool:
        if pack.manifest.replaced:
            return False
        source, made = pack.manifest.source, (pack.manifest.quant or "").upper()
        same_source = source == origin or (pack.manifest.revision is not None and source.lower() == origin.lower())
        return same_source and (quant is None or made in (quant.upper(), f"UD-{quant.upper()}"))

    packs = list(filter(fits, store.readable()))
    exact = [pack for pack in packs if quant and (pack.manifest.quant or "").upper() == quant.upper()]
    return exact or packs


def packs_of_reference(reference: HubReference, store: Store) -> list[Pack]:
    return [pack for pack in packs_made_from(reference.repository, reference.quant, store) if reference.fits(pack)]


def _hub_reference(name: str) -> HubReference | None:
    try:
        return parse_hub_reference(name)
    except StrataError:  # an address of some other site
        return None


def _packs_at(path: Path, store: Store) -> list[Pack]:
    packs = store.readable()
    if own := [pack for pack in packs if pack.folder == path]:
        return own
    packs = [pack for pack in packs if not pack.manifest.replaced]
    made = [pack for pack in packs if pack.manifest.local_source == path]
    made = made or [pack for pack in packs if pack.manifest.source == str(path)]
    current = [pack for pack in made if not pack.is_behind_checkpoint()]
    if made and not current:
        raise UnavailableModelError(
            f"{path} has changed since it was packed as {made[0].name}.\n"
            f"Run `strata pack {made[0].name}`, or ask for the earlier weights by that name."
        )
    return current


def _packs_of_repository(name: str, reference: HubReference, store: Store) -> list[Pack]:
    if packs := packs_of_reference(reference, store):
        return packs
    if others := packs_made_from(reference.repository, None, store):
        raise _only_others(name, others)
    _refuse_another_size(name, store)
    if store.once_had(reference.repository):
        raise _removed(name, store)
    if reference.repository.lower() in _CATALOGUED:
        raise UnavailableModelError(
            f"There is no pack of {name}.\nRun `strata pack {name}`, or name one that `strata models` lists."
        )
    return []


def _only_others(name: str, others: list[Pack]) -> UnavailableModelError:
    return UnavailableModelError(
        f"There is no pack of {name}, only {', '.join(pack.name for pack in others)}.\n"
        f"Ask for that, or run `strata pack {name}`."
    )


def _removed(name: str, store: Store) -> UnavailableModelError:
    if new_name := renamed_to(name, store):
        return UnavailableModelError(f"The pack {name} has been renamed.\nAsk for {new_name}.")
    return UnavailableModelError(
        f"The pack {name} has been removed.\nPack it again, or name one that `strata models` lists."
    )


def _ambiguous(text: str, names: list[str]) -> UnavailableModelError:
    return UnavailableModelError(f"{text} could be any of these packs: {', '.join(names)}.\nName one of them.")
