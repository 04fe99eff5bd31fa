"""A GGUF model in another tool's store. Its pack refers to the files where they lie, and keeps the tool's names."""

import os
from collections.abc import Sequence
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import default_sampling
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.header import Header, read_header
from strata_cli.packs.manifest import Manifest, Pack, Role, stamps_of
from strata_cli.packs.other_tools.found import FoundModel
from strata_cli.packs.other_tools.ollama import why_only_ollama_reads
from strata_cli.packs.roles import role_of
from strata_cli.packs.shards import open_shards
from strata_cli.packs.sources import Source, Workshop, file_elsewhere
from strata_cli.packs.tool_names import Tool, family_of
from strata_cli.packs.work_folder import WorkFolder


class OtherToolsGguf(Source):
    def __init__(self, model: FoundModel) -> None:
        self._model = model
        self._refuse(model.problem)
        for path in (model.path, *(path for _, path in model.companions)):
            if not os.path.exists(path):
                self._refuse(f"{path} is missing, or not yours to read.\nCheck it in that tool.")
        self._shards = open_shards(model.path)
        if model.tool is Tool.OLLAMA:
            self._refuse(why_only_ollama_reads(self._shards.header))
        self._files: list[tuple[Role, Path]] = [("model", shard) for shard in self._shards.paths]
        self._files += model.companions
        self.origin, self.title, self.weights = model.origin, model.title, model.path
        self.size = sum(path.stat().st_size for _, path in self._files)
        self.projector_size = sum(path.stat().st_size for role, path in self._files if role == "projector")

    def _refuse(self, problem: str) -> None:
        if problem:
            name = self._model.names[0]
            short_name = (
                f" `strata pack {family_of(name)}` downloads one that runs." if family_of(name) in SHORT_NAMES else ""
            )
            raise StrataError(f"Strata can't run {name} from {self._model.tool.label}: {problem}{short_name}")

    def is_unchanged_since(self, pack: Pack) -> bool:
        manifest = pack.manifest
        return (
            [(file.role, Path(file.path)) for file in manifest.files] == self._files
            and all(manifest.describes(file, Path(file.path).stat()) for file in manifest.files)
            and (manifest.sampling, manifest.tool_names) == (self._model.sampling, self._model.names)
        )

    def headers(self) -> Sequence[Header]:
        return self._shards.headers

    def head_header(self) -> Header | None:
        return next((read_header(path) for role, path in self._files if role == "draft"), None)

    def _report_what_is_unused(self, reporter: Reporter) -> None:
        unused, given = list(self._model.unused), self._model.sampling
        applied = default_sampling(EngineOptions(), self._shards.header.metadata, given)
        if outranked := [name for name, value in given.items() if getattr(applied, name) != round(value, 6)]:
            unused.append(f"The GGUF's own advice outranks its {', '.join(outranked)}. config.toml outranks both.")
        if unused:
            heading = f"{self._model.names[0]} will not run quite as it does in {self._model.tool.label}:"
            reporter.notice("\n  ".join([heading, *unused]))

    def build(self, workshop: Workshop) -> tuple[WorkFolder, Manifest]:
        self._report_what_is_unused(workshop.reporter)
        return workshop.staging, Manifest(
            source=self.origin,
            tool_names=self._model.names,
            architecture=self._shards.header.architecture,
            role=role_of(self._shards.headers),
            stamps=stamps_of(path for _, path in self._files),
            files=tuple(file_elsewhere(role, path, self._model.hashes.get(path)) for role, path in self._files),
            sampling=dict(self._model.sampling),
        )


def source_of(model: FoundModel, quant: str | None = None) -> Source:
    """Raises StrataError if Strata can't run it."""
    if model.is_checkpoint:
        from strata_cli.packs.checkpoints import LocalSafetensors  # numpy is slow to import

        return LocalSafetensors(model.path, quant)
    if quant:
        raise StrataError(f"{model.names[0]} is already a GGUF, and Strata uses it as it is.\nLeave out --quant.")
    return OtherToolsGguf(model)
