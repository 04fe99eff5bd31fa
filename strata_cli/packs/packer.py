"""From what the user typed to a pack of that source as it is now, making the pack if need be."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.base.text import format_size
from strata_cli.packs.catalogue import HEAD_REPOSITORIES, STARTER_MODEL
from strata_cli.packs.idle_settings import idle_settings
from strata_cli.packs.local_gguf import LocalGguf
from strata_cli.packs.manifest import Pack, holds_pack, read_pack
from strata_cli.packs.names import (
    choose_among,
    pack_named,
    packs_made_from,
    packs_of_reference,
    renamed_to,
    resolve_name,
)
from strata_cli.packs.other_tools.lookup import find_in_other_tools, present_source, runnable_copies_of
from strata_cli.packs.reference import HubReference, existing_path, parse_reference
from strata_cli.packs.shards import find_model_file
from strata_cli.packs.sources import Quantize, Source, Workshop
from strata_cli.packs.store import Store, check_name
from strata_cli.packs.tool_names import is_called

# The Hub's client and numpy are imported where they are needed: a model that is already packed shouldn't wait for them.

LARGE_DOWNLOAD_BYTES = 5 * 10**9


class ChoiceNeededError(StrataError):
    """A repository has several quantizations, and none was named."""

    def __init__(self, repository: str, sources: list[Source]) -> None:
        listing = "".join(f"\n  {repository}:{source.quant}  ({format_size(source.size)})" for source in sources)
        super().__init__(f"{repository} comes in several sizes. Choose one:{listing}")
        self.sources = sources


def _holds_model(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.gguf")) or any(path.glob("*.safetensors"))
    return path.suffix.lower() == ".gguf"


def _local_source(path: Path, quant: str | None) -> Source:
    file = find_model_file(path) if path.is_dir() else path
    if file is None:
        from strata_cli.packs.checkpoints import LocalSafetensors

        return LocalSafetensors(path, quant)
    if quant:
        raise StrataError(
            f"{file} is already a GGUF, and Strata uses it as it is.\n"
            "Leave out --quant, or pack the model's safetensors."
        )
    return LocalGguf(file, with_companions=path.is_dir())


class Packer:
    def __init__(
        self,
        quantize: Quantize,
        reporter: Reporter,
        best_size: Callable[[Sequence[Source]], Source] | None = None,
        outlook: Callable[[Source], str] | None = None,
    ) -> None:
        """`best_size` chooses for a short name, and `outlook` says how a large download would run.

        They are passed in because planning lives a layer up.
        """
        self._best_size, self._outlook = best_size, outlook
        self.store = Store()
        self._quantize = quantize
        self._reporter = reporter

    def find(
        self, text: str | None, quant: str | None = None, *, reuse: bool = True, update: bool = False
    ) -> Pack | Source:
        """The pack that `text` means, or else what to make it from. Without `reuse`, always the source.

        A path, a repository or another tool's name means its weights as they are now. A pack's name or a short name
        means the pack as it stands, unless `update` is set.
        """
        if text is None:
            last = self.store.last_used_name()
            if name := pack_named(last, self.store) or renamed_to(last, self.store):
                return self._unless_its_tool_moved_it(name)
            return self._find_on_hub(HubReference(STARTER_MODEL, is_short=True), reuse=True, update=False)
        if not (name := pack_named(text, self.store)):
            return self._find_source(text, quant, reuse, update)
        pack, path = self.store.require(name), existing_path(text)
        if path and path != pack.folder and _holds_model(path):
            if path != pack.manifest.local_source:
                raise StrataError(
                    f"{text} is both a pack, of {pack.manifest.source}, and a model here, {path}.\n"
                    f"Write {name}:latest for the pack, or ./{text} for the other."
                )
            update = True
        if is_called(text, pack.manifest.tool_names):  # it is its tool's name too, as `mine` is of `mine:latest`
            update = True
        if reuse and not (update or quant):
            return self._unless_its_tool_moved_it(name)
        return self._from_source_of(pack, quant, reuse)

    def _find_source(self, text: str, quant: str | None, reuse: bool, update: bool) -> Pack | Source:
        found = None if existing_path(text) else find_in_other_tools(text, quant, self.store, self._reporter)
        if isinstance(found, Pack):
            return self._from_source_of(found, quant, reuse)
        if found:
            return self._pack_or(found) if reuse else found
        if new_name := renamed_to(text, self.store):
            self._reporter.notice(f"The pack {text} has been renamed {new_name}.")
        reference = parse_reference(text, self.store.names())
        if isinstance(reference, Path):
            return self._find_local(reference, quant, reuse, update)
        if quant and reference.quant and quant.upper() != reference.quant.upper():
            raise StrataError(f"{text} and --quant {quant} disagree. Give just one of them.")
        return self._find_on_hub(replace(reference, quant=quant or reference.quant), reuse, update)

    def _unless_its_tool_moved_it(self, name: str) -> Pack | Source:
        """Ollama deletes a model's file when it pulls a newer one."""
        pack = self._as_it_stands(name)
        if pack.manifest.tool_names and not pack.has_every_file():
            return self._from_source_of(pack, None, reuse=True)
        return pack

    def _as_it_stands(self, name: str) -> Pack:
        pack = self.store.require(resolve_name(name, self.store) or name)
        if pack.is_behind_checkpoint():
            self._reporter.notice(
                f"{pack.manifest.source} has changed since it was packed as {pack.name}. "
                f"`strata pack {pack.name}` converts it again."
            )
        return pack

    def _from_source_of(self, pack: Pack, quant: str | None, reuse: bool) -> Pack | Source:
        manifest = pack.manifest
        is_same_pack = reuse and (quant is None or quant.upper() == (manifest.quant or "").upper())
        if is_same_pack and manifest.replaced:
            return pack
        if manifest.tool_names:
            if not (present := present_source(pack, quant, self._reporter, may_stand=is_same_pack)):
                return self._as_it_stands(pack.name)
            return self._pack_or(present, pack.name) if reuse else present
        if not (path := manifest.local_source):
            reference = HubReference(manifest.source, quant or manifest.quant, manifest.branch)
            if is_same_pack:
                return self._check_hub(pack, reference, update=True)
            return self._find_on_hub(reference, reuse, update=True)
        if not path.exists():
            if is_same_pack:
                return self._as_it_stands(pack.name)
            raise StrataError(f"{pack.name} was made from {path}, which is gone.\nPass the model's path.")
        source = _local_source(path, quant or manifest.quant)
        return self._pack_or(source, pack.name if is_same_pack else None) if reuse else source

    def _pack_or(self, source: Source, name: str | None = None) -> Pack | Source:
        """The pack of the source as it is now, or else the source, with its `earlier` pack set if it has one."""
        last = self.store.last_used_name()
        packs = [pack for pack in self.store.readable() if name in (None, pack.name) and source.is_origin_of(pack)]
        packs.sort(key=lambda pack: pack.name != last)
        source.earlier = next(iter(packs), None)
        return next(filter(source.is_unchanged_since, packs), source)

    def _find_local(self, path: Path, quant: str | None, reuse: bool, update: bool) -> Pack | Source:
        if holds_pack(path):
            return read_pack(path)
        source = _local_source(path, quant)
        if not reuse:
            return source
        if source.quant and not (quant or update):  # running a checkpoint reuses the quant it was packed with
            made = {pack.name: pack.manifest.quant for pack in packs_made_from(source.origin, None, self.store)}
            if made and (self.store.last_used_name() in made or source.quant not in made.values()):
                source = _local_source(path, made[choose_among(str(path), list(made), self.store)])
        return self._pack_or(source)

    def _find_on_hub(self, reference: HubReference, reuse: bool, update: bool) -> Pack | Source:
        packs = packs_of_reference(reference, self.store) if reuse else []
        if not packs or (update and not reference.quant and len({pack.manifest.quant for pack in packs}) > 1):
            source = self._remote_source(reference)
            return self._pack_or(source) if reuse else source
        pack = self.store.require(choose_among(reference.repository, [pack.name for pack in packs], self.store))
        if reference.is_short and not update:
            return pack
        return self._check_hub(pack, replace(reference, quant=reference.quant or pack.manifest.quant), update)

    def _check_hub(self, pack: Pack, reference: HubReference, update: bool) -> Pack | Source:
        """The pack, unless the Hub now has other files for the reference. An update also seeks a head that it lacks."""
        manifest = pack.manifest
        seeks_head = update and manifest.source.lower() in HEAD_REPOSITORIES and not pack.has("draft")
        if reference.revision != manifest.revision:  # a commit never changes
            from strata_cli.packs.hub import newest_commit

            try:
                commit = newest_commit(reference.repository, reference.revision)
            except StrataError as error:
                cause = str(error).partition("\n")[0]
                self._reporter.notice(f"{cause} Using {pack.name}, without checking for a newer revision.")
                return pack
            # Q4_K_M stands for a pack of UD-Q4_K_M only if the repository has no plain Q4_K_M.
            is_exact = (reference.quant or "").upper() == (manifest.quant or "").upper()
            if commit != manifest.revision or not is_exact or seeks_head:
                source = self._remote_source(reference)
                return self._pack_or(source, pack.name if source.is_origin_of(pack) else None)
        return pack

    def sizes_on_hub(self, reference: HubReference) -> list[Source]:
        from strata_cli.packs.remote import find_sizes

        return find_sizes(reference, self.store.downloads, self._reporter)

    def _remote_source(self, reference: HubReference) -> Source:
        sizes = self.sizes_on_hub(reference)
        if len(sizes) == 1:
            return sizes[0]
        if not (reference.is_short and self._best_size):
            raise ChoiceNeededError(reference.repository, sizes)
        with self._reporter.task("Choosing a size"):
            best = self._best_size(sizes)
        self._reporter.notice(
            f"Chose {best.quant} ({format_size(best.size)}) for this machine. "
            f"`strata pack {best.origin}` lists the other sizes."
        )
        return best

    def _before_download(self, source: Source, agreed: bool) -> None:
        if (size := source.download_size()) <= LARGE_DOWNLOAD_BYTES:
            return
        if copies := "".join(f"\n  strata pack {copy.origin}" for copy in runnable_copies_of(source.origin)):
            self._reporter.notice(f"This disk already has a model of that name. With no download:{copies}")
        outlook = ""
        if self._outlook:
            with self._reporter.task("Estimating its speed"):
                outlook = f"{self._outlook(source)}\n"
        if agreed:
            self._reporter.notice(f"{outlook}Downloading {format_size(size)}.")
            return
        what, otherwise = source.title, ""
        if source.earlier:
            what, otherwise = f"a new revision of {what}", f" To run the one that you have, name {source.earlier.name}."
        if not self._reporter.confirm(f"{outlook}Download {format_size(size)} for {what}?"):
            raise StrataError(
                f"The download of {format_size(size)} for {what} was not started.\n{outlook}"
                f"To start it, run `strata pack {source.origin}:{source.quant}`.{otherwise}"
            )

    def build(self, source: Source, name: str | None = None, *, agreed: bool = False) -> Pack:
        """Makes the pack. Unless the user has `agreed`, a large download is asked about first."""
        if name:
            name = check_name(name)
            if isinstance(found := self._pack_or(source, name), Pack):
                return found
        elif source.earlier:
            name = source.earlier.name
        self._before_download(source, agreed)
        with self.store.writing(self._reporter) as staging:
            # Another process may have made it while this one waited for its turn.
            if isinstance(found := self._pack_or(source, name), Pack):
                return found
            if source.earlier:
                self._reporter.notice(f"{source.origin} may have changed since {source.earlier.name} was packed.")
            elif name and self.store.free_name(name) != name:
                raise StrataError(f"The name {name} is taken.\nChoose another, or run `strata models remove {name}`.")
            folder, manifest = source.build(Workshop(staging, self._reporter, self._quantize))
            if source.earlier:
                return self.store.replace(source.earlier, folder, manifest, self._reporter)
            return self.store.publish(folder, name or self.store.free_name(source.title), manifest)

    def obtain(self, text: str | None) -> Pack:
        found = self.find(text)
        pack = found if isinstance(found, Pack) else self.build(found)
        for notice in idle_settings(self.store):
            self._reporter.notice(notice)
        return pack
