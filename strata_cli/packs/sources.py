"""What a pack can be made from. Looking at a source changes nothing; `build` does the work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.progress import Reporter
from strata_cli.packs.digests import file_sha256, sample_digest
from strata_cli.packs.header import Header
from strata_cli.packs.manifest import Manifest, Pack, PackFile, Role
from strata_cli.packs.work_folder import WorkFolder

# (F16 file, file to write, llama.cpp's file type, reporter). It is passed in because llama.cpp lives a layer up.
Quantize = Callable[[Path, Path, int, Reporter], None]


@dataclass(frozen=True)
class Workshop:
    staging: WorkFolder  # empty, and cleared afterwards whatever happens
    reporter: Reporter
    quantize: Quantize


class Source(ABC):
    origin: str
    quant: str | None = None
    branch: str | None = None
    title: str
    size: int  # of the model's files once packed
    projector_size = 0
    weights: Path | None = None  # a GGUF file that will be run where it lies
    is_begun = False  # some of it has been downloaded
    earlier: Pack | None = None  # the pack made before this source changed, which the new pack replaces

    def is_origin_of(self, pack: Pack) -> bool:
        """Whether the pack was made from this source, then or now."""
        manifest = pack.manifest
        return (manifest.source, manifest.quant) == (self.origin, self.quant) and not manifest.replaced

    @abstractmethod
    def is_unchanged_since(self, pack: Pack) -> bool:
        """Whether the pack still matches this source. Call it only if `is_origin_of(pack)`."""

    def download_size(self) -> int:
        return 0

    def download(self, reporter: Reporter) -> None:  # noqa: B027 (a local source has nothing to fetch)
        """The first part of `build`, which can be done ahead of it."""

    @abstractmethod
    def headers(self) -> Sequence[Header]:
        """Read without fetching any weights. For a model that has yet to be converted, an estimate."""

    def head_header(self) -> Header | None:
        """Of the separate draft head that comes with the model, if one does. Raises StrataError."""
        return None

    @abstractmethod
    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        """Returns a folder that is ready to become the pack, and its manifest."""


def own_file(role: Role, path: Path, reporter: Reporter, sha256: str | None = None) -> PackFile:
    return PackFile(role=role, path=path.name, size=path.stat().st_size, sha256=sha256 or file_sha256(path, reporter))


def file_elsewhere(role: Role, path: Path, sha256: str | None = None) -> PackFile:
    size, sample = path.stat().st_size, sample_digest(path)
    return PackFile(role=role, path=str(path), size=size, sha256=sha256, sample_sha256=sample)
