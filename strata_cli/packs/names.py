"""What a model's name means, for requests and commands alike. It reads only the store, and never the network.

`NAME:latest` is NAME, and letter case matters only in a path. A name is tried, in this order, as:

1. a pack's own name;
2. the short name, repository or absolute path that a pack was made from, with `:QUANT` to choose among several;
3. the name or source of a pack that has been removed, which is an error.
"""

import os
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.manifest import Pack
from strata_cli.packs.moves import successor_of
from strata_cli.packs.reference import HubReference, existing_path, parse_hub_reference, unknown_name_advice
from strata_cli.packs.store import Store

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
    elif reference := _hub_reference(name):
        packs = _packs_of_repository(name, reference, store)
    else:
        packs = []
    if not packs and store.once_had(name):
        raise _removed(name)
    return [pack.name for pack in packs]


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
        raise UnavailableModelError(
            f"There is no pack of {name}, only {', '.join(pack.name for pack in others)}.\n"
            f"Ask for that, or run `strata pack {name}`."
        )
    if store.once_had(reference.repository):
        raise _removed(name)
    if reference.repository.lower() in _CATALOGUED:
        raise UnavailableModelError(
            f"There is no pack of {name}.\nRun `strata pack {name}`, or name one that `strata models` lists."
        )
    return []


def _removed(name: str) -> UnavailableModelError:
    return UnavailableModelError(
        f"The pack {name} has been removed.\nPack it again, or name one that `strata models` lists."
    )


def _ambiguous(text: str, names: list[str]) -> UnavailableModelError:
    return UnavailableModelError(f"{text} could be any of these packs: {', '.join(names)}.\nName one of them.")
