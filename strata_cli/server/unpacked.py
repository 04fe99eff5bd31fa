"""Requests for a model that another tool holds on this disk, which the current model must not answer."""

import time

from strata_cli.base.progress import Reporter
from strata_cli.packs.names import UnavailableModelError, resolve_name
from strata_cli.packs.other_tools.found import FoundModel
from strata_cli.packs.other_tools.search import NAMING_TOOLS, found_models, models_called
from strata_cli.packs.store import Store
from strata_cli.packs.tool_names import split_tool

_FRESH_SECONDS = 10  # an agent sends a name of its own with every request, and a store may be large


class UnpackedModels:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._models: list[FoundModel] = []
        self._stale_at = 0.0

    def _held(self) -> list[FoundModel]:
        if time.monotonic() >= self._stale_at:
            self._models = found_models(Reporter(), NAMING_TOOLS)
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        return self._models

    def resolve(self, text: str) -> str | None:
        """For a name that no pack has: the pack that was made from that model's file, by its path.

        None if the name is no tool's. Raises UnavailableModelError if it is, and there is no such pack.
        """
        models = models_called(text, self._held())
        if not models and not split_tool(text)[0]:
            return None
        if len(models) == 1 and (name := resolve_name(str(models[0].path), self._store)):
            return name
        shown = text.strip()[:200]
        raise UnavailableModelError(
            f"{shown} is another tool's model, and has no pack.\n"
            f"Run `strata pack {shown}`, or name one that `strata models` lists."
        )
