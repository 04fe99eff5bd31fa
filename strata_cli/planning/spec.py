"""What the model's process is told to load, and what it reports back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.packs.header import read_header
from strata_cli.packs.manifest import PROFILE_NAME, Pack
from strata_cli.packs.shards import ShardSet
from strata_cli.planning.plan import Plan
from strata_cli.planning.shape import ModelShape, model_shape


@dataclass(frozen=True)
class ModelSpec:
    name: str
    shards: ShardSet
    projector: Path | None
    draft: Path | None
    shape: ModelShape
    options: EngineOptions
    folder: Path  # the pack's

    @property
    def profile(self) -> Path:
        """Where routing counts are read at start. The pack's own are also kept up to date."""
        return self.options.expert_profile or self.folder / PROFILE_NAME


def model_spec(pack: Pack, options: EngineOptions) -> ModelSpec:
    shards = pack.shards()
    projector = options.mmproj or next(iter(pack.paths("projector")), None)
    draft = (options.mtp or next(iter(pack.paths("draft")), None)) if options.spec != 0 else None
    projector_bytes = 0
    if projector:
        header = read_header(projector)
        if header.architecture != "clip":
            raise StrataError(f"{projector} is not a vision projector.\nPass the model's mmproj file as --mmproj.")
        projector_bytes = header.file_size
    draft_header = read_header(draft) if draft else None
    if draft_header and not draft_header.number("{}.nextn_predict_layers"):
        raise StrataError(f"{draft} has no MTP head.\nPass the model's mtp file as --mtp, or leave the flag out.")
    shape = model_shape(shards.headers, draft_header, projector_bytes)
    return ModelSpec(pack.name, shards, projector, draft, shape, options, pack.folder)


@dataclass(frozen=True)
class ModelInfo:
    plan: Plan
    gpus: tuple[str, ...]
    kernels: str | None  # which of Strata's kernels run, if any
    expert_engine: str | None  # whose GPU expert cache runs, if any
    notices: tuple[str, ...]
    allocated: Mapping[str, int]  # bytes by buffer, as llama.cpp reported them
    vocabulary_size: int
    special_tokens: Mapping[str, int]
    bos_text: str
    eos_text: str
    sees_pictures: bool
    drafts_with_head: bool
