"""What an encoder's process is told to load, and the memory that it needs. An encoder embeds or reranks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.settings import for_pack, pack_table
from strata_cli.packs.header import Header
from strata_cli.packs.manifest import Pack
from strata_cli.packs.roles import PackRole
from strata_cli.packs.shards import ShardSet
from strata_cli.planning.file_stamps import FileStamp, stamp_of
from strata_cli.planning.layout import GIB, MIB
from strata_cli.planning.shape import model_shape
from strata_cli.planning.spec import ModelSpec

BATCH_TOKENS = 256  # of short texts that are computed together. Attention's cost grows with its square.
_MOST_TOKENS = 8192  # of one text, unless the pack's table sets max_context
_MOST_SET_ASIDE = 2 * GIB  # unless it is asked for, since it may push experts out to the disk
_PROCESS_BYTES = 128 * MIB
_GPU_CONTEXT_BYTES = 512 * MIB
_MASK_BYTES = 6  # for each pair of tokens: a float, and its copy as a half


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    role: PackRole
    shards: ShardSet
    options: EngineOptions
    on_gpu: bool
    max_tokens: int  # of one input
    stamps: tuple[FileStamp, ...]

    @property
    def memory_bytes(self) -> int:
        overhead = _GPU_CONTEXT_BYTES if self.on_gpu else 0
        return encoder_bytes(self.shards.headers, self.max_tokens) + overhead

    def has_changed(self) -> bool:
        return any(stamp.has_changed() for stamp in self.stamps)


def usual_max_tokens(headers: Sequence[Header]) -> int:
    return min(model_shape(headers).trained_context, _MOST_TOKENS)


def encoder_bytes(headers: Sequence[Header], max_tokens: int) -> int:
    """An estimate for the longest input, which is computed in one batch."""
    shape, header, tokens = model_shape(headers), headers[0], max(max_tokens, BATCH_TOKENS)
    is_causal = header.metadata.get(f"{header.architecture}.attention.causal", True)
    cache = 2 * sum(layer.kv_values for layer in shape.layers) if is_causal else 0
    weights = sum(tensor.size for each in headers for tensor in each.tensors)
    return _PROCESS_BYTES + weights + tokens * (4 * shape.activation_width + cache + _MASK_BYTES * tokens)


def encoder_spec(pack: Pack, role: PackRole, options: EngineOptions, *, on_gpu: bool) -> EncoderSpec:
    """Refuses a pack of another role. The server's --max-context is for chat models, so only a pack's table counts."""
    shards = pack.shards(role)
    asked = pack_table(pack.name).get("max_context")
    max_tokens = min(asked, model_shape(shards.headers).trained_context) if asked else usual_max_tokens(shards.headers)
    stamps = tuple(map(stamp_of, shards.paths))
    return EncoderSpec(pack.name, role, shards, for_pack(options, pack.name), on_gpu, max_tokens, stamps)


def _usual_room(packs: Sequence[Pack], options: EngineOptions, *, on_gpu: bool) -> int:
    """For the largest pack of each role, of those that are small enough."""
    largest: dict[PackRole, int] = {}
    for pack in packs:
        if (role := pack.manifest.role) != "chat":
            with suppress(StrataError):  # a request for that pack is told why
                size = encoder_spec(pack, role, options, on_gpu=on_gpu).memory_bytes
                largest[role] = max(largest.get(role, 0), size if size <= _MOST_SET_ASIDE else 0)
    return min(sum(largest.values()), _MOST_SET_ASIDE)


def with_room_for_encoders(spec: ModelSpec, packs: Sequence[Pack], server: ServerOptions) -> ModelSpec:
    """A chat model's spec, whose plan will leave memory for the encoders among `packs`."""
    on_gpu, asked = server.encoder_device == "gpu", server.encoder_gib
    size = _usual_room(packs, spec.options, on_gpu=on_gpu) if asked is None else int(asked * GIB)
    if on_gpu:
        reserve = spec.options.vram_reserve_mib + size // MIB
        return replace(spec, options=replace(spec.options, vram_reserve_mib=reserve))
    return replace(spec, shape=replace(spec.shape, encoder_bytes=size))
