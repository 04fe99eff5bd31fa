"""The packs that a server may load: the one it was started with, and those in the store. It makes none."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import pack_table
from strata_cli.chat.chat_model import ChatModel
from strata_cli.packs.manifest import Pack, read_pack
from strata_cli.packs.store import Store
from strata_cli.planning.spec import ModelSpec, model_spec

Start = Callable[[ModelSpec, Reporter], ChatModel]

# These describe one model, and would break another, or silently change its replies.
_OF_ONE_MODEL = ("chat_template", "mmproj", "mtp", "expert_profile", "rope_scale")


def _former_names(spec: ModelSpec, store: Store) -> frozenset[str]:
    """A file that was moved and served again gets a new pack, while clients go on asking for the old one."""

    def has_moved(pack: Pack) -> bool:
        path = next(Path(file.path) for file in pack.manifest.files if file.role == "model")
        return path.is_absolute() and path.name == spec.shards.paths[0].name and not os.path.exists(path)

    return frozenset(pack.name for pack in store.readable() if has_moved(pack))


class PackSource:
    def __init__(self, first: ModelSpec, options: EngineOptions, start: Start) -> None:
        self.first, self._folder = first.name, first.folder
        self._unused: ModelSpec | None = first
        self._options, self._start, self._store = options, start, Store()
        self.former_names = _former_names(first, self._store)

    def names(self) -> list[str]:
        """The first may be a folder outside the store."""
        return sorted({*self._store.names(), *([self.first] if self._folder.is_dir() else [])} - self.former_names)

    def _spec(self, name: str) -> ModelSpec:
        if name == self.first:
            spec, self._unused = self._unused, None
            return spec or model_spec(read_pack(self._folder), self._options)
        table = pack_table(name)
        own: dict[str, Any] = {option: table.get(option) for option in _OF_ONE_MODEL}
        spec = model_spec(self._store.require(name), replace(self._options, **own))
        context = spec.options.max_context and min(spec.options.max_context, spec.longest_context)
        return replace(spec, options=replace(spec.options, max_context=context))

    def opener(self, name: str, context: int) -> Callable[[Reporter], ChatModel]:
        spec = self._spec(name)
        if context > (longest := spec.longest_context):
            raise StrataError(f"It was trained for a context of {longest:,} tokens, and {context:,} are needed.")
        if context > (spec.options.max_context or 0):
            spec = replace(spec, options=replace(spec.options, max_context=context))
        return partial(self._start, spec)
