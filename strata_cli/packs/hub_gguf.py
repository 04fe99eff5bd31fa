"""One quantization in a Hub repository of GGUF files."""

from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.progress import Reporter
from strata_cli.packs import generation_config
from strata_cli.packs.borrowed_head import BorrowedHead
from strata_cli.packs.catalogue import HEAD_REPOSITORIES
from strata_cli.packs.download import Download, download_folder
from strata_cli.packs.generation_config import GenerationConfig, parse_generation_config
from strata_cli.packs.header import Header
from strata_cli.packs.hub import RemoteFile, Repository
from strata_cli.packs.manifest import Manifest, Pack, PackFile, Role
from strata_cli.packs.roles import role_of
from strata_cli.packs.shards import open_shards
from strata_cli.packs.sources import Source, Workshop, file_elsewhere, own_file
from strata_cli.packs.variants import Variant, choose_head
from strata_cli.packs.work_folder import WorkFolder


class HubGguf(Source):
    def __init__(self, repository: Repository, variant: Variant, downloads: Path, heads: Repository | None) -> None:
        """`heads` is another repository, which has the MTP head that this one lacks."""
        head = choose_head(heads, variant.quant) if heads else None
        self._head = BorrowedHead(heads, head, downloads) if heads and head else None
        self._repository = repository
        self._variant = variant
        self._folder = download_folder(downloads, repository, variant.quant)
        self._cached = {file: path for file in variant.files if (path := repository.cached(file))}
        # Shards must share a folder, and the cache has one for each commit.
        folders = {self._cached[shard].parent if shard in self._cached else None for shard in variant.shards}
        self._has_shards_cached = len(folders) == 1 and None not in folders
        self.origin = repository.name
        self.branch = repository.branch
        self.quant = variant.quant
        self.title = f"{repository.name.split('/')[1].lower().removesuffix('-gguf')}-{variant.quant}"
        self.size = variant.size + (head.size if head else 0)
        self.projector_size = variant.projector.size if variant.projector else 0
        self.is_begun = self._folder.path.exists() or variant.shards[0] in self._cached

    def is_origin_of(self, pack: Pack) -> bool:
        return self._repository.is_origin_of(pack.manifest) and pack.manifest.quant == self.quant

    def is_unchanged_since(self, pack: Pack) -> bool:
        """Compares the files' hashes, since most commits change only the model card or other quantizations."""
        manifest, files = pack.manifest, self._variant.files
        if self._head and not pack.has("draft"):
            return False
        if self._repository.is_no_newer_than(manifest):
            return Path(manifest.files[0].path).name == files[0].name
        hashes = [file.sha256 for file in files]
        borrows_head = self.origin.lower() in HEAD_REPOSITORIES and not self._variant.draft
        packed = [file.sha256 for file in manifest.files if not (borrows_head and file.role == "draft")]
        if None in hashes or hashes != packed:
            return False
        recommended = self._generation_config(Reporter())
        return (manifest.sampling, manifest.end_tokens) == (recommended.sampling, recommended.end_tokens)

    def _kept(self) -> dict[str | None, Path]:
        return self.earlier.untouched_files() if self.earlier else {}

    def _on_disk(self) -> dict[RemoteFile, Path]:
        """The files that need no download: those in the Hub's cache, and those that the earlier pack has too."""
        kept = self._kept()
        return {file: kept[file.sha256] for file in self._variant.files if file.sha256 in kept} | self._cached

    def _download(self) -> Download:
        on_disk = self._on_disk()
        return Download(self._repository, [file for file in self._variant.files if file not in on_disk], self._folder)

    def download_size(self) -> int:
        return self._download().bytes_left() + (self._head.download_size(self._kept()) if self._head else 0)

    def download(self, reporter: Reporter) -> None:
        self._download().run(reporter)

    def headers(self) -> Sequence[Header]:
        return [self._repository.read_header(shard) for shard in self._variant.shards]

    def head_header(self) -> Header | None:
        if self._variant.draft:
            return self._repository.read_header(self._variant.draft)
        return self._head.header() if self._head else None

    def _place(self, role: Role, file: RemoteFile, reporter: Reporter) -> PackFile:
        """Refers to a file where it lies in the Hub's cache, or else makes sure that it is in the pack's folder.

        If the cache has only some of the shards together, those that it has are linked or copied in.
        """
        if file in self._cached and (role != "model" or self._has_shards_cached):
            return file_elsewhere(role, self._cached[file], file.sha256)
        own = self._folder.path / file.name
        if found := self._on_disk().get(file):
            self._folder.link_in(file.name, found)
        return own_file(role, own, reporter, file.sha256)

    def _generation_config(self, reporter: Reporter) -> GenerationConfig:
        for file in self._repository.files:
            if file.path == generation_config.NAME and file.size:
                return parse_generation_config(self._repository.read_start(file, generation_config.MAX_BYTES), reporter)
        return GenerationConfig()

    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        recommended = self._generation_config(workshop.reporter)
        self.download(workshop.reporter)
        roles: dict[RemoteFile | None, Role] = {self._variant.projector: "projector", self._variant.draft: "draft"}
        files = tuple(self._place(roles.get(file, "model"), file, workshop.reporter) for file in self._variant.files)
        shards = open_shards(self._folder.path / files[0].path)
        if self._head and (head := self._head.bring(self._folder, self._kept(), workshop.reporter)):
            files += (head,)
        return self._folder, Manifest(
            source=self.origin,
            revision=self._repository.revision,
            branch=self.branch,
            quant=self.quant,
            architecture=shards.header.architecture,
            role=role_of(shards.headers),
            files=files,
            sampling=recommended.sampling,
            end_tokens=recommended.end_tokens,
        )
