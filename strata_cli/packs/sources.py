"""The kinds of thing that a pack can be made from. Looking at one changes nothing; `build` does the work."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import require_space
from strata_cli.base.progress import Reporter
from strata_cli.packs import generation_config
from strata_cli.packs.convert.checkpoint import Checkpoint, Json, parse_settings
from strata_cli.packs.convert.converter import convert, is_needed, language_config
from strata_cli.packs.convert.preview import preview_header
from strata_cli.packs.download import Download, file_sha256
from strata_cli.packs.header import Header
from strata_cli.packs.hub import RemoteFile, Repository
from strata_cli.packs.manifest import Manifest, PackFile, Role
from strata_cli.packs.moves import sample_digest
from strata_cli.packs.quants import QUANTS, choose_quant, quantized_size
from strata_cli.packs.shards import is_draft_head_name, is_projector_name, model_stem, open_shards
from strata_cli.packs.variants import Variant

# (F16 file, file to write, llama.cpp's file type, reporter). It is passed in because llama.cpp lives a layer up.
Quantize = Callable[[Path, Path, int, Reporter], None]


@dataclass(frozen=True)
class Workshop:
    staging: Path  # empty, and deleted afterwards whatever happens
    reporter: Reporter
    quantize: Quantize


class Source(ABC):
    origin: str
    quant: str | None = None
    title: str
    size: int  # of the model's files once packed
    companion_size = 0  # of a projector and a draft head, which the headers don't show
    is_begun = False  # some of it has been downloaded

    def download_size(self) -> int:
        return 0

    def download(self, reporter: Reporter) -> None:  # noqa: B027 (a local source has nothing to fetch)
        """The first part of `build`, which can be done ahead of it."""

    @abstractmethod
    def headers(self) -> Sequence[Header]:
        """Read without fetching any weights. For a model that has yet to be converted, an estimate."""

    @abstractmethod
    def build(self, workshop: Workshop) -> tuple[Path, Manifest]:
        """Returns a folder that is ready to become the pack, and its manifest."""


def _describe(role: Role, path: Path, folder: Path, sha256: str | None = None) -> PackFile:
    if path.parent == folder:
        return PackFile(role=role, path=path.name, size=path.stat().st_size, sha256=sha256)
    sample = sample_digest(path) if role == "model" else None
    return PackFile(role=role, path=str(path), size=path.stat().st_size, sha256=sha256, sample_sha256=sample)


def _sampling_in(folder: Path, reporter: Reporter) -> dict[str, float]:
    if not (path := folder / generation_config.NAME).is_file():
        return {}
    with path.open("rb") as file:
        return generation_config.parse_sampling(file.read(generation_config.MAX_BYTES), reporter)


class LocalGguf(Source):
    def __init__(self, path: Path, with_companions: bool) -> None:
        self._shards = open_shards(path)
        self._folder = path.parent
        found = [*self._folder.glob("*.gguf"), *self._folder.glob("[mM][tT][pP]/*.gguf")] if with_companions else []
        self._companions = sorted(path for path in found if not path.name.startswith("."))
        self.origin = str(self._shards.paths[0])
        self.title = model_stem(path.name)
        self.size = sum(shard.stat().st_size for shard in self._shards.paths)

    def headers(self) -> Sequence[Header]:
        return self._shards.headers

    def build(self, workshop: Workshop) -> tuple[Path, Manifest]:
        files = [_describe("model", path, workshop.staging) for path in self._shards.paths]
        roles: dict[Role, Callable[[str], bool]] = {"projector": is_projector_name, "draft": is_draft_head_name}
        for role, fits in roles.items():
            fitting = (path for path in self._companions if fits(path.relative_to(self._folder).as_posix()))
            files += [_describe(role, path, workshop.staging) for path in fitting][:1]
        return workshop.staging, Manifest(
            source=self.origin,
            architecture=self._shards.header.architecture,
            files=tuple(files),
            sampling=_sampling_in(self._folder, workshop.reporter),
        )


def _download_folder(downloads: Path, repository: Repository, part: str) -> Path:
    return downloads / f"{repository.name.replace('/', '--')}--{part}--{repository.revision[:12]}"


class HubGguf(Source):
    def __init__(self, repository: Repository, variant: Variant, downloads: Path) -> None:
        self._repository = repository
        self._variant = variant
        self._headers: list[Header] = []
        self._folder = _download_folder(downloads, repository, variant.quant)
        self._cached = {file: path for file in variant.files if (path := repository.cached(file))}
        self.origin = repository.name
        self.quant = variant.quant
        self.title = f"{repository.name.split('/')[1].lower().removesuffix('-gguf')}-{variant.quant}"
        self.size = variant.size
        self.companion_size = variant.size - sum(shard.size for shard in variant.shards)
        self.is_begun = self._folder.exists() or variant.shards[0] in self._cached

    def _download(self) -> Download:
        return Download(self._repository, [f for f in self._variant.files if f not in self._cached], self._folder)

    def download_size(self) -> int:
        return self._download().bytes_left()

    def download(self, reporter: Reporter) -> None:
        self._download().run(reporter)

    def headers(self) -> Sequence[Header]:
        self._headers = self._headers or [self._repository.read_header(shard) for shard in self._variant.shards]
        return self._headers

    def _place(self, file: RemoteFile) -> Path:
        """Where a file is used from. Shards must share a folder, so a set that is partly cached is linked in."""
        own = self._folder / file.name
        if file not in self._cached:
            return own
        if file not in self._variant.shards or self._cached.keys() >= set(self._variant.shards):
            return self._cached[file]
        own.unlink(missing_ok=True)
        try:
            own.hardlink_to(self._cached[file].resolve())
        except OSError:
            shutil.copyfile(self._cached[file], own)
        return own

    def _sampling(self, reporter: Reporter) -> dict[str, float]:
        for file in self._repository.files:
            if file.path == generation_config.NAME and file.size:
                data = self._repository.read_start(file, generation_config.MAX_BYTES)
                return generation_config.parse_sampling(data, reporter)
        return {}

    def build(self, workshop: Workshop) -> tuple[Path, Manifest]:
        sampling = self._sampling(workshop.reporter)
        self.download(workshop.reporter)
        self._folder.mkdir(parents=True, exist_ok=True)
        roles: dict[RemoteFile | None, Role] = {self._variant.projector: "projector", self._variant.draft: "draft"}
        files = tuple(
            _describe(roles.get(file, "model"), self._place(file), self._folder, file.sha256)
            for file in self._variant.files
        )
        return self._folder, Manifest(
            source=self.origin,
            revision=self._repository.revision,
            quant=self.quant,
            architecture=open_shards(self._folder / files[0].path).header.architecture,
            files=files,
            sampling=sampling,
        )


class _Convertible(Source):
    quant: str

    def __init__(self, origin: str, name: str, quant: str | None, weight_bytes: int, config: Json) -> None:
        self._config = language_config(config, origin)
        self.origin = origin
        self.quant = choose_quant(quant, weight_bytes)
        self.title = f"{name}-{self.quant}"
        self.size = quantized_size(weight_bytes, self.quant)
        self._name = name
        self._working_space = self.size + (weight_bytes if self.quant != "F16" else 0)

    def headers(self) -> Sequence[Header]:
        try:
            return [preview_header(self._config, self.size)]
        except (KeyError, TypeError, ArithmeticError) as error:
            raise StrataError(
                f"config.json in {self.origin} is incomplete: {error}.\nUse a GGUF of the model."
            ) from None

    def _convert(self, folder: Path, workshop: Workshop, revision: str | None = None) -> tuple[Path, Manifest]:
        staging = workshop.staging
        require_space(staging, self._working_space, f"converting {self._name}")
        model, projector, whole = staging / "model.gguf", staging / "mmproj.gguf", staging / "f16.gguf"
        sampling = _sampling_in(folder, workshop.reporter)
        convert(folder, self._name, sampling, model if self.quant == "F16" else whole, projector, workshop.reporter)
        if self.quant != "F16":
            workshop.quantize(whole, model, QUANTS[self.quant][0], workshop.reporter)
            whole.unlink()
        made: dict[Role, Path] = {"model": model, "projector": projector}
        files = [
            _describe(role, path, staging, file_sha256(path, lambda _: None))
            for role, path in made.items()
            if path.exists()
        ]
        architecture = open_shards(model).header.architecture
        return staging, Manifest(
            source=self.origin, revision=revision, quant=self.quant, architecture=architecture, files=tuple(files)
        )


class LocalSafetensors(_Convertible):
    def __init__(self, folder: Path, quant: str | None) -> None:
        if not (folder / "config.json").exists():
            raise StrataError(f"{folder} has no .gguf file and no config.json.\nPass the folder that holds the model.")
        weight_bytes = sum(path.stat().st_size for path in folder.glob("model*.safetensors") if path.exists())
        in_hub_cache = folder.parent.name == "snapshots"  # models--org--repo/snapshots/COMMIT
        name = folder.parent.parent.name.split("--")[-1] if in_hub_cache else folder.name
        super().__init__(str(folder), name, quant, weight_bytes, Checkpoint(folder).config)
        self._folder = folder

    def build(self, workshop: Workshop) -> tuple[Path, Manifest]:
        return self._convert(self._folder, workshop)


class HubSafetensors(_Convertible):
    def __init__(self, repository: Repository, quant: str | None, downloads: Path) -> None:
        files = {file.path: file for file in repository.files if is_needed(file.path)}
        weight_bytes = sum(file.size for path, file in files.items() if path.endswith(".safetensors"))
        if "config.json" not in files or not weight_bytes:
            raise StrataError(
                f"{repository.name} has no GGUF files of a model, and no safetensors model.\n"
                "Search huggingface.co for the model's name and GGUF."
            )
        config = parse_settings(repository.read_start(files["config.json"], 2**22), f"config.json in {repository.name}")
        super().__init__(repository.name, repository.name.split("/")[1], quant, weight_bytes, config)
        self._repository = repository
        self._folder = _download_folder(downloads, repository, "safetensors")
        self._cached = {name: path for name, file in files.items() if (path := repository.cached(file))}
        self._missing = [file for name, file in files.items() if name not in self._cached]

    def download_size(self) -> int:
        return Download(self._repository, self._missing, self._folder).bytes_left()

    def download(self, reporter: Reporter) -> None:
        Download(self._repository, self._missing, self._folder).run(reporter, self._working_space)

    def build(self, workshop: Workshop) -> tuple[Path, Manifest]:
        self.download(workshop.reporter)
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, path in self._cached.items():
            (self._folder / name).unlink(missing_ok=True)
            try:
                (self._folder / name).symlink_to(path)
            except OSError:  # Windows needs a privilege for links
                shutil.copyfile(path, self._folder / name)
        built = self._convert(self._folder, workshop, self._repository.revision)
        shutil.rmtree(self._folder)
        return built
