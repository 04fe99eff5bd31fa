"""A GGUF model that is already on the disk. Its pack refers to the files where they lie."""

from collections.abc import Callable, Sequence
from pathlib import Path

from strata_cli.base.progress import Reporter
from strata_cli.packs.generation_config import read_generation_config
from strata_cli.packs.header import Header, read_header
from strata_cli.packs.manifest import Manifest, Pack, Role, stamps_of
from strata_cli.packs.roles import role_of
from strata_cli.packs.shards import is_draft_head_name, is_projector_name, model_stem, open_shards
from strata_cli.packs.sources import Source, Workshop, file_elsewhere
from strata_cli.packs.work_folder import WorkFolder

_COMPANIONS: dict[Role, Callable[[str], bool]] = {"projector": is_projector_name, "draft": is_draft_head_name}


def companions_in(folder: Path) -> tuple[tuple[Role, Path], ...]:
    found = sorted([*folder.glob("*"), *folder.glob("[mM][tT][pP]/*")])
    paths = [path for path in found if path.suffix.lower() == ".gguf" and path.name[0] != "." and path.is_file()]
    companions: list[tuple[Role, Path]] = []
    for role, fits in _COMPANIONS.items():
        companions += [(role, path) for path in paths if fits(path.relative_to(folder).as_posix())][:1]
    return tuple(companions)


class LocalGguf(Source):
    def __init__(self, path: Path, with_companions: bool) -> None:
        self._shards = open_shards(path)
        self._folder = path.parent
        self._with_companions = with_companions
        self._files: list[tuple[Role, Path]] = [("model", shard) for shard in self._shards.paths]
        if with_companions:
            self._files += companions_in(self._folder)
        self.origin = str(self._shards.paths[0])
        self.title, self.weights = model_stem(path.name), self._shards.paths[0]
        self.size = sum(shard.stat().st_size for shard in self._shards.paths)
        self.projector_size = sum(path.stat().st_size for role, path in self._files if role == "projector")

    def _has_files_of(self, pack: Pack) -> bool:
        return [(file.role, Path(file.path)) for file in pack.manifest.files] == self._files

    def is_origin_of(self, pack: Pack) -> bool:
        """A file and its folder count as one source, unless the folder adds a projector or a draft head."""
        is_asked_alike = pack.manifest.is_of_folder == self._with_companions
        return super().is_origin_of(pack) and (is_asked_alike or self._has_files_of(pack))

    def is_unchanged_since(self, pack: Pack) -> bool:
        manifest, recommended = pack.manifest, read_generation_config(self._folder, Reporter())
        return (
            self._has_files_of(pack)
            and all(manifest.describes(file, Path(file.path).stat()) for file in manifest.files)
            and (manifest.sampling, manifest.end_tokens) == (recommended.sampling, recommended.end_tokens)
        )

    def headers(self) -> Sequence[Header]:
        return self._shards.headers

    def head_header(self) -> Header | None:
        return next((read_header(path) for role, path in self._files if role == "draft"), None)

    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        recommended = read_generation_config(self._folder, workshop.reporter)
        return workshop.staging, Manifest(
            source=self.origin,
            with_companions=self._with_companions,
            architecture=self._shards.header.architecture,
            role=role_of(self._shards.headers),
            stamps=stamps_of(path for _, path in self._files),
            files=tuple(file_elsewhere(role, path) for role, path in self._files),
            sampling=recommended.sampling,
            end_tokens=recommended.end_tokens,
        )
