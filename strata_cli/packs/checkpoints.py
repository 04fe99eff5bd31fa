"""Safetensors models, in a folder or on the Hub. Their packs hold a conversion."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file, require_space
from strata_cli.base.progress import Reporter
from strata_cli.packs.convert.checkpoint import Checkpoint, Json, parse_settings
from strata_cli.packs.convert.converter import OutputPaths, convert, is_encoder, language_config
from strata_cli.packs.convert.files import POOLING_CONFIG, checkpoint_files, is_needed
from strata_cli.packs.convert.preview import preview_header
from strata_cli.packs.download import Download, download_folder
from strata_cli.packs.header import Header
from strata_cli.packs.hub import RemoteFile, Repository, open_repository
from strata_cli.packs.manifest import Manifest, Pack, Role, stamps_of
from strata_cli.packs.quants import QUANTS, choose_quant, quantized_size
from strata_cli.packs.roles import role_of
from strata_cli.packs.shards import open_shards
from strata_cli.packs.sources import Source, Workshop, own_file
from strata_cli.packs.work_folder import WorkFolder


class _Convertible(Source):
    quant: str

    def __init__(self, origin: str, name: str, quant: str | None, weight_bytes: int, config: Json) -> None:
        self._config = language_config(config, origin)
        self.origin = origin
        self.quant = choose_quant(quant or ("F16" if is_encoder(config) else None), weight_bytes)  # they are small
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

    def _convert(self, checkpoint: Checkpoint, workshop: Workshop) -> Manifest:
        staging, reporter = workshop.staging.path, workshop.reporter
        require_space(staging, self._working_space, f"converting {self._name}")
        model, projector, whole = staging / "model.gguf", staging / "mmproj.gguf", staging / "f16.gguf"
        workshop.staging.claim([model.name, projector.name, whole.name])
        if self.quant == "F16":
            end_tokens = convert(checkpoint, self._name, OutputPaths(model, projector), reporter)
        else:
            end_tokens = convert(checkpoint, self._name, OutputPaths(whole, projector), reporter)
            workshop.quantize(whole, model, QUANTS[self.quant][0], reporter)
            delete_file(whole)
        made: dict[Role, Path] = {"model": model, "projector": projector}
        shards = open_shards(model)
        return Manifest(
            source=self.origin,
            quant=self.quant,
            architecture=shards.header.architecture,
            role=role_of(shards.headers),
            files=tuple(own_file(role, path, reporter) for role, path in made.items() if path.exists()),
            end_tokens=end_tokens,
        )


class LocalSafetensors(_Convertible):
    def __init__(self, folder: Path, quant: str | None) -> None:
        checkpoint = Checkpoint(folder)
        # An index can give its shards any names.
        weights = list(folder.glob("model*.safetensors")) or list(folder.glob("*.safetensors"))
        weight_bytes = sum(path.stat().st_size for path in weights if path.exists())
        in_hub_cache = folder.parent.name == "snapshots"  # models--org--repo/snapshots/COMMIT
        name = folder.parent.parent.name.split("--")[-1] if in_hub_cache else folder.name
        super().__init__(str(folder), name, quant, weight_bytes, checkpoint.config)
        self._folder = folder

    def is_unchanged_since(self, pack: Pack) -> bool:
        return pack.manifest.stamps == stamps_of(checkpoint_files(self._folder))

    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        stamps = stamps_of(checkpoint_files(self._folder))
        manifest = self._convert(Checkpoint(self._folder), workshop)
        if stamps != stamps_of(checkpoint_files(self._folder)):
            raise StrataError(f"{self._folder} changed while it was converted.\nPack it once it has been saved whole.")
        return workshop.staging, manifest.model_copy(update={"stamps": stamps})


class HubSafetensors(_Convertible):
    def __init__(self, repository: Repository, quant: str | None, downloads: Path) -> None:
        files = {file.path: file for file in repository.files if is_needed(file.path)}
        weight_bytes = sum(file.size for path, file in files.items() if path.endswith(".safetensors"))
        if "config.json" not in files or not weight_bytes:
            raise StrataError(
                f"{repository.name} has no GGUF files of a model, and no safetensors model.\n"
                "Search huggingface.co for the model's name and GGUF."
            )
        self._repository = repository
        config = self._settings(files["config.json"])
        super().__init__(repository.name, repository.name.split("/")[1], quant, weight_bytes, config)
        self.branch = repository.branch
        self._files = set(files.values())
        self._pooling = files.pop(POOLING_CONFIG, None)  # read at the end, since a download's folder has no subfolders
        self._folder = download_folder(downloads, repository, "safetensors")
        self._cached = {name: path for name, file in files.items() if (path := repository.cached(file))}
        self._missing = [file for name, file in files.items() if name not in self._cached]

    def _settings(self, file: RemoteFile) -> Json:
        return parse_settings(self._repository.read_start(file, 2**22), f"{file.path} in {self._repository.name}")

    def is_origin_of(self, pack: Pack) -> bool:
        return self._repository.is_origin_of(pack.manifest) and pack.manifest.quant == self.quant

    def is_unchanged_since(self, pack: Pack) -> bool:
        """Most commits change only the model card, so the files are compared with those of the pack's commit."""
        if self._repository.is_no_newer_than(pack.manifest):
            return True
        try:
            then = open_repository(self.origin, pack.manifest.revision, Reporter())
        except StrataError:  # the commit is gone
            return False
        return not then.offline and {file for file in then.files if is_needed(file.path)} == self._files

    def download_size(self) -> int:
        return Download(self._repository, self._missing, self._folder).bytes_left()

    def download(self, reporter: Reporter) -> None:
        Download(self._repository, self._missing, self._folder).run(reporter, self._working_space)

    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        self.download(workshop.reporter)
        self._folder.claim(self._cached)
        for name, path in self._cached.items():
            link = self._folder.path / name
            delete_file(link)
            try:
                link.symlink_to(path)
            except OSError:  # Windows needs a privilege for links
                shutil.copyfile(path, link)
        fetched = {self._pooling.path: self._settings(self._pooling)} if self._pooling else {}
        manifest = self._convert(Checkpoint(self._folder.path, fetched), workshop)
        self._folder.clear()
        origin = {"revision": self._repository.revision, "branch": self.branch}
        return workshop.staging, manifest.model_copy(update=origin)
