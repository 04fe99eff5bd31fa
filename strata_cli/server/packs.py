"""The packs that a server may load: the one it was started with, and those in the store. It makes none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import pack_table
from strata_cli.chat.chat_model import ChatModel
from strata_cli.packs.manifest import MANIFEST_NAME, Manifest, Pack, read_pack
from strata_cli.packs.moves import name_left_vacant
from strata_cli.packs.names import UnavailableModelError, former_names, resolve_name
from strata_cli.packs.store import Store
from strata_cli.planning.encoder_spec import with_room_for_encoders
from strata_cli.planning.spec import ModelSpec, model_spec
from strata_cli.server.unpacked import UnpackedModels

Start = Callable[[ModelSpec, Reporter], ChatModel]

# These describe one model, and would break another, or silently change its replies.
_OF_ONE_MODEL = ("chat_template", "mmproj", "mtp", "lora", "expert_profile", "rope_scale")


def _is_pack(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()


def _removed(name: str) -> UnavailableModelError:
    return UnavailableModelError(f"The pack {name} is no longer there.\nName one that `strata models` lists.")


class PackSource:
    def __init__(
        self, first: ModelSpec, options: EngineOptions, server: ServerOptions, start: Start, file: Path | None = None
    ) -> None:
        """`file` is the first model's, if the user named that and not a pack."""
        self.first, self._first_folder = first.name, first.folder
        self.options, self._start, self._store = options, start, Store()
        self._server, self._unpacked = server, UnpackedModels(self._store)
        first_pack = read_pack(first.folder)
        self._unused: tuple[ModelSpec, Manifest] | None = first, first_pack.manifest
        self._loaded_manifest = first_pack.manifest
        self._names_seen = {first.name.lower(), *self._store.names()}
        # The first may be a folder outside the store, whose names the store doesn't know.
        is_stored = any(pack.folder == first.folder for pack in self._store.readable())
        outside_names = () if is_stored else (first.name, str(first.folder))
        self._outside_names = {name.lower() for name in outside_names}
        self._file, self.file_name = file, name_left_vacant(file, first_pack, self._store)

    def _takes_over(self, name: str) -> bool:
        """Whether the first model answers to this name, as it is its file's. That ends if the lost file is back."""
        if name != self.file_name or not _is_pack(self._first_folder):
            return False
        return name == name_left_vacant(self._file, read_pack(self._first_folder), self._store)

    def names(self) -> list[str]:
        first = {self.first} if _is_pack(self._first_folder) else set()
        others = set(self._store.names()) - former_names(self._store)
        return sorted({name for name in others if not self._takes_over(name)} | first)

    def resolve(self, text: str) -> str | None:
        plain = text.strip().lower().removesuffix(":latest")
        if plain in self._outside_names:
            return self.first
        if name := resolve_name(text, self._store):
            self._names_seen.add(name)
            if name == plain and self._takes_over(name):
                return self.first
        elif plain in self._names_seen:  # its folder was deleted by hand, which leaves no record in the store
            raise _removed(plain)
        return name or self._unpacked.resolve(text)

    def has_changed(self, model: ChatModel) -> bool:
        try:
            manifest = read_pack(model.engine.spec.folder).manifest
        except (StrataError, OSError):
            return True
        return manifest != self._loaded_manifest or model.engine.changed_file() is not None

    def pack(self, name: str) -> Pack:
        if name == self.first and _is_pack(self._first_folder):
            return read_pack(self._first_folder)
        if name == self.first or not self._store.has(name):
            raise _removed(name)
        return self._store.require(name)

    def spec(self, pack: Pack) -> ModelSpec:
        if pack.name == self.first:
            return model_spec(pack, self.options)
        table = pack_table(pack.name)
        own: dict[str, Any] = {option: table.get(option) for option in _OF_ONE_MODEL}
        spec = model_spec(pack, replace(self.options, **own))
        context = spec.options.max_context and min(spec.options.max_context, spec.longest_context)
        return replace(spec, options=replace(spec.options, max_context=context))

    def opener(self, name: str, context: int) -> Callable[[Reporter], ChatModel]:
        if self._unused and name == self.first:
            (spec, manifest), self._unused = self._unused, None
        else:
            pack = self.pack(name)
            spec, manifest = self.spec(pack), pack.manifest
        if context > (longest := spec.longest_context):
            raise StrataError(f"It was trained for a context of {longest:,} tokens, and {context:,} are needed.")
        if context > (spec.options.max_context or 0):
            spec = replace(spec, options=replace(spec.options, max_context=context))
        return partial(self._open, spec, manifest)

    def _open(self, spec: ModelSpec, manifest: Manifest, reporter: Reporter) -> ChatModel:
        self._loaded_manifest = manifest
        return self._start(with_room_for_encoders(spec, self._store.readable(), self._server), reporter)
