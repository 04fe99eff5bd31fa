"""From what the user typed to a pack, making it if need be."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.base.text import format_size
from strata_cli.packs.catalogue import STARTER_MODEL
from strata_cli.packs.manifest import MANIFEST_NAME, Pack, read_pack
from strata_cli.packs.reference import HubReference, parse_reference
from strata_cli.packs.shards import find_model_file, shard_names
from strata_cli.packs.store import Store, check_name

# Sources bring in the Hub client and numpy, which a model that is already packed shouldn't wait for.
if TYPE_CHECKING:
    from strata_cli.packs.sources import Quantize, Source

LARGE_DOWNLOAD_BYTES = 5 * 10**9


class ChoiceNeededError(StrataError):
    """A repository has several quantizations, and none was named."""

    def __init__(self, repository: str, sources: "list[Source]") -> None:
        listing = "".join(f"\n  {repository}:{source.quant}  ({format_size(source.size)})" for source in sources)
        super().__init__(f"{repository} comes in several sizes. Choose one:{listing}")
        self.sources = sources


class Packer:
    def __init__(
        self, quantize: "Quantize", reporter: Reporter, best_size: "Callable[[Sequence[Source]], Source] | None" = None
    ) -> None:
        """`best_size` chooses for a short name. It is passed in because planning lives a layer up."""
        self._best_size = best_size
        self.store = Store()
        self._quantize = quantize
        self._reporter = reporter

    def find(self, text: str | None, quant: str | None = None, *, reuse: bool = True) -> "Pack | Source":
        """The pack that `text` names, or else what to make it from. With `reuse`, any pack of that source will do."""
        if text is None:
            return self.store.get(self.store.last_used_name()) or self.find(STARTER_MODEL)
        if pack := self.store.get(text):
            if quant is None and reuse:
                return pack
            text, quant = pack.manifest.source, quant or pack.manifest.quant
        reference = parse_reference(text, self.store.names())
        if isinstance(reference, Path):
            return self._find_local(reference, quant, reuse)
        if quant and reference.quant and quant.upper() != reference.quant.upper():
            raise StrataError(f"{text} and --quant {quant} disagree. Give just one of them.")
        reference = replace(reference, quant=quant or reference.quant)
        if reuse and not reference.revision and (pack := self._made_from(reference.repository, reference.quant)):
            return pack
        return self._find_remote(reference)

    def _made_from(self, origin: str, quant: str | None) -> Pack | None:
        def fits(pack: Pack) -> bool:
            source, made = pack.manifest.source, (pack.manifest.quant or "").upper()
            same_source = source == origin or (pack.manifest.revision is not None and source.lower() == origin.lower())
            return same_source and (quant is None or made in (quant.upper(), f"UD-{quant.upper()}"))

        last = self.store.last_used_name()
        return min(filter(fits, self.store.readable()), key=lambda pack: pack.name != last, default=None)

    def _find_local(self, path: Path, quant: str | None, reuse: bool) -> "Pack | Source":
        if (path / MANIFEST_NAME).is_file():
            return read_pack(path)
        file = find_model_file(path) if path.is_dir() else path
        if file and quant:
            raise StrataError(
                f"{file} is already a GGUF, and Strata uses it as it is.\n"
                "Leave out --quant, or pack the model's safetensors."
            )
        origin = file.with_name(shard_names(file.name)[0]) if file else path
        if reuse and (pack := self._made_from(str(origin), quant)):
            return pack
        from strata_cli.packs.sources import LocalGguf, LocalSafetensors

        if file is None:
            return LocalSafetensors(path, quant)
        return LocalGguf(file, with_companions=path.is_dir())

    def _find_remote(self, reference: HubReference) -> "Source":
        from strata_cli.packs.remote import find_sizes

        sizes = find_sizes(reference, self.store.downloads, self._reporter)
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

    def build(self, source: "Source", name: str | None = None, *, agreed: bool = False) -> Pack:
        """Makes the pack. Unless the user has `agreed`, a large download is asked about first."""
        from strata_cli.packs.sources import Workshop

        name = name and check_name(name)
        size = source.download_size()
        question = f"Download {format_size(size)} for {source.title}?"
        if size > LARGE_DOWNLOAD_BYTES and not agreed and not self._reporter.confirm(question):
            raise StrataError(
                f"{source.title} is a download of {format_size(size)}, which was not started.\n"
                f"To start it, run `strata pack {source.origin}:{source.quant}`."
            )
        with self.store.writing(self._reporter) as staging:
            # Another process may have made it while this one waited for its turn.
            existing = self.store.get(name) if name else self._made_from(source.origin, source.quant)
            if existing and (existing.manifest.source, existing.manifest.quant) == (source.origin, source.quant):
                return existing
            if name and self.store.free_name(name) != name:
                raise StrataError(f"The name {name} is taken.\nChoose another, or run `strata models remove {name}`.")
            folder, manifest = source.build(Workshop(staging, self._reporter, self._quantize))
            return self.store.publish(folder, name or self.store.free_name(source.title), manifest)

    def obtain(self, text: str | None) -> Pack:
        found = self.find(text)
        return found if isinstance(found, Pack) else self.build(found)
