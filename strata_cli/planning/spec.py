"""What the model's process is told to load, and what it reports back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import Sampling, default_sampling
from strata_cli.base.settings import for_pack
from strata_cli.packs.header import Header, read_header
from strata_cli.packs.manifest import PROFILE_NAME, Pack
from strata_cli.packs.shards import ShardSet
from strata_cli.planning.file_stamps import FileStamp, stamp_of
from strata_cli.planning.lora import Lora, read_lora
from strata_cli.planning.machine import Machine
from strata_cli.planning.picture_batch import picture_batch
from strata_cli.planning.plan import Plan
from strata_cli.planning.shape import ModelShape, holds_head, model_shape


@dataclass(frozen=True)
class ModelSpec:
    name: str
    shards: ShardSet
    projector: Path | None
    draft: Path | None
    shape: ModelShape
    options: EngineOptions
    folder: Path  # the pack's
    sampling: Sampling  # for requests that give none
    head_problem: str = ""  # why a draft head that there is, or should be, is not used
    stamps: tuple[FileStamp, ...] = ()  # of the shards, the projector, the head and the LoRA
    end_tokens: tuple[int, ...] = ()  # that the publisher lists, which the file may not mark
    lora: Lora | None = None

    def changed_file(self) -> Path | None:
        """One of the model's files that has been written or replaced since this was made."""
        return next((stamp.path for stamp in self.stamps if stamp.has_changed()), None)

    @property
    def longest_context(self) -> int:
        return self.shape.longest_context(self.options.rope_scale)

    @property
    def profile(self) -> Path:
        """Where routing counts are read at start. The pack's own are also kept up to date."""
        return self.options.expert_profile or self.folder / PROFILE_NAME

    def without_head(self, problem: str) -> "ModelSpec":
        return replace(self, draft=None, shape=self.shape.without_head(), head_problem=problem)


def _with_projector(shape: ModelShape, projector: Path) -> ModelShape:
    header = read_header(projector)
    if header.architecture != "clip":
        raise StrataError(f"{projector} is not a vision projector.\nPass the model's mmproj file as --mmproj.")
    return replace(shape, projector_bytes=header.file_size, picture_batch=picture_batch(header))


def _taps_layers(header: Header) -> bool:
    return f"{header.architecture}.target_layers" in header.metadata


def _separate_head(path: Path, *, is_asked_for: bool) -> Header | str:
    """Its header, or why it is skipped. A flag that names no head at all is a mistake, and is refused."""
    header = read_header(path)
    if _taps_layers(header):
        return f"{path.name} is an EAGLE-3, DFlash or DSpark head, and Strata runs only MTP heads"
    if holds_head([header]):
        return header
    if is_asked_for:
        raise StrataError(f"{path} has no MTP head.\nPass the model's mtp file as --mtp, or leave the flag out.")
    return f"{path.name} has no MTP head"


def _refuse_a_lone_head(name: str, shards: ShardSet) -> None:
    header = shards.header
    has_first_layer = any(tensor.name.startswith("blk.0.") for tensor in shards.tensors)
    has_trunk = has_first_layer and header.number("{}.block_count") > header.number("{}.nextn_predict_layers")
    if _taps_layers(header) or (holds_head(shards.headers) and not has_trunk):
        raise StrataError(f"{name} is a draft head, not a model.\nRun the model that it was made for.")


def model_spec(pack: Pack, options: EngineOptions) -> ModelSpec:
    options, shards = for_pack(options, pack.name), pack.shards()
    _refuse_a_lone_head(pack.name, shards)
    projector = options.mmproj or next(iter(pack.paths("projector")), None)
    draft = (options.mtp or next(iter(pack.paths("draft")), None)) if options.spec != 0 else None
    head = _separate_head(draft, is_asked_for=draft == options.mtp) if draft else ""
    draft, header, problem = (draft, head, "") if isinstance(head, Header) else (None, None, head)
    shape = model_shape(shards.headers, header)
    if projector:
        shape = _with_projector(shape, projector)
    lora = read_lora(options.lora, shards) if options.lora else None
    if lora:
        shape = replace(shape, other_bytes=shape.other_bytes + lora.size)
    if options.spec != 0 and not shape.draft_layers and shards.header.number("{}.nextn_predict_layers"):
        problem = problem or "the model's file declares an MTP head and doesn't hold it. --mtp takes a separate one"
    sampling = default_sampling(options, shards.header.metadata, pack.sampling)
    stamps = tuple(stamp_of(path) for path in (*shards.paths, projector, draft, lora and lora.path) if path)
    spec = ModelSpec(pack.name, shards, projector, draft, shape, options, pack.folder, sampling, problem, stamps)
    spec = replace(spec, end_tokens=pack.manifest.end_tokens, lora=lora)
    return spec.without_head("") if options.spec == 0 else spec


@dataclass(frozen=True)
class Provision:
    """What a model gets on this machine. It can be learned without loading any weights."""

    plan: Plan
    kernels: str | None
    types_without_kernel: tuple[str, ...]
    head_problem: str


@dataclass(frozen=True)
class InfillTokens:
    """The tokens that mark the parts of a prompt whose middle is to be filled in."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None  # opens a prompt of several files
    file: int | None  # comes before each file's name


@dataclass(frozen=True)
class ModelInfo:
    plan: Plan
    machine: Machine  # as it was before the model was loaded
    kernels: str | None  # which of Strata's kernels run, if any
    notices: tuple[str, ...]
    allocated: Mapping[str, int]  # bytes by buffer, as llama.cpp reported them
    vocabulary_size: int
    special_tokens: Mapping[str, int]
    bos_text: str
    eos_text: str
    sees_pictures: bool
    drafts_with_head: bool
    head_problem: str = ""
    types_without_kernel: tuple[str, ...] = ()
    infill: InfillTokens | None = None

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.machine.gpu_descriptions

    @property
    def provision(self) -> Provision:
        return Provision(self.plan, self.kernels, self.types_without_kernel, self.head_problem)
