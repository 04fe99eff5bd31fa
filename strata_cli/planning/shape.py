"""What a model needs memory for, worked out from its headers alone."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import Header, LongArray, TensorInfo

EXPERT_TENSOR = r"blk\.(\d+)\.ffn_(gate|up|down|gate_up)_exps\.weight"
TABLE_TENSOR = "per_layer_token_embd.weight"
_MOST_LAYERS = 512  # llama.cpp's limit
_RECURRENT_TENSOR = re.compile(r"\.(ssm_|shortconv|time_mix)")


@dataclass(frozen=True)
class Layer:
    """The weights' sizes are exact. The rest serves the estimate that is made when llama.cpp can't be asked."""

    dense_bytes: int
    expert_bytes: int
    kv_values: int  # per token
    sliding: bool
    state_bytes: int  # per sequence, in a recurrent layer
    expert_tensors: tuple[tuple[str, int], ...] = ()  # the type and the bytes of each, in the order of their names

    @property
    def largest_expert_tensor(self) -> int:
        return max((size for _, size in self.expert_tensors), default=0)


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[Layer, ...]
    draft_layers: tuple[Layer, ...]  # of an MTP head
    draft_output_bytes: int  # a separate head brings its own
    nextn_layers: int  # that llama.cpp counts after the model's own, whether or not it loads them
    embedding_bytes: int
    output_bytes: int  # 0 if the embedding doubles as the output
    other_bytes: int  # of tensors outside the layers
    table_bytes: int
    projector_bytes: int
    trained_context: int
    sliding_window: int
    vocabulary: int
    hidden: int
    activation_width: int  # floats per token that are alive at once in a layer
    experts: int
    experts_used: int
    picture_batch: int = 0  # the most tokens of a picture that must be read in one step
    encoder_bytes: int = 0  # RAM to set aside for the embedding and reranking models that a server runs beside it

    def longest_context(self, rope_scale: float | None) -> int:
        return int(self.trained_context * (rope_scale or 1))

    def without_head(self) -> "ModelShape":
        return replace(self, draft_layers=(), draft_output_bytes=0)

    @property
    def expert_bytes(self) -> int:
        return sum(layer.expert_bytes for layer in self.layers)

    @property
    def largest_expert_layer(self) -> int:
        return max(layer.expert_bytes for layer in self.layers)

    def expert_bytes_of(self, layers: Iterable[int]) -> int:
        return sum(self.layers[number].expert_bytes for number in layers)

    @property
    def draft_dense_bytes(self) -> int:
        return sum(layer.dense_bytes for layer in self.draft_layers) + self.draft_output_bytes

    @property
    def draft_expert_bytes(self) -> int:
        return sum(layer.expert_bytes for layer in self.draft_layers)

    @property
    def recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def bytes_per_token(self) -> int:
        """The weights that one token reads."""
        dense = sum(layer.dense_bytes for layer in self.layers) + (self.output_bytes or self.embedding_bytes)
        return dense + self.expert_bytes * self.experts_used // max(self.experts, 1)


def _per_layer(header: Header, key: str, index: int, default: int) -> int:
    value = header.metadata.get(f"{header.architecture}.{key}", default)
    if isinstance(value, tuple):
        value = value[index] if index < len(value) else default
    return value if isinstance(value, int) and value >= 0 else default


def _slides(header: Header, index: int) -> bool:
    """Whether a layer has a sliding window. If the file gives no pattern, every other layer is assumed to."""
    if not header.number("{}.attention.sliding_window"):
        return False
    pattern = header.metadata.get(f"{header.architecture}.attention.sliding_window_pattern", 2)
    if isinstance(pattern, tuple):
        return index < len(pattern) and bool(pattern[index])
    return isinstance(pattern, int) and (pattern <= 0 or index % pattern < pattern - 1)


def _kv_values(header: Header, index: int) -> int:
    if index >= header.number("{}.block_count") - header.number("{}.attention.shared_kv_layers"):
        return 0
    heads = _per_layer(header, "attention.head_count", index, 1)
    key = header.number("{}.attention.key_length", header.number("{}.embedding_length") // max(heads, 1))
    value = header.number("{}.attention.value_length", key)
    if _slides(header, index):
        key = header.number("{}.attention.key_length_swa", key)
        value = header.number("{}.attention.value_length_swa", value)
    if header.number("{}.attention.key_length_mla"):  # the keys are latents, and double as the values
        value = 0
    values = _per_layer(header, "attention.head_count_kv", index, heads) * (key + value)
    return values and values + 2 * header.number("{}.attention.indexer.key_length")


def _state_bytes(header: Header, index: int) -> int:
    hidden = header.number("{}.embedding_length")
    if length := header.number("{}.shortconv.l_cache"):
        return 4 * hidden * (length - 1)
    if head := header.number("{}.wkv.head_size"):
        return 4 * hidden * (head + 2)
    inner, state = header.number("{}.ssm.inner_size"), header.number("{}.ssm.state_size")
    channels = inner + 2 * header.number("{}.ssm.group_count") * state
    if head := header.number("{}.kda.head_dim"):
        inner, state = head * _per_layer(header, "attention.head_count", index, 1), head
        channels = 3 * inner
    return 4 * (state * inner + max(header.number("{}.ssm.conv_kernel") - 1, 0) * channels)


def _layer(header: Header, index: int, tensors: Sequence[TensorInfo]) -> Layer:
    by_name = sorted(tensors, key=lambda tensor: tensor.name)
    expert_tensors = tuple((t.type, t.size) for t in by_name if re.fullmatch(EXPERT_TENSOR, t.name))
    experts = sum(size for _, size in expert_tensors)
    dense = sum(tensor.size for tensor in tensors) - experts
    recurrent = any(_RECURRENT_TENSOR.search(tensor.name) for tensor in tensors)
    attends = not recurrent or any(".attn_output." in tensor.name for tensor in tensors)
    values, state = _kv_values(header, index) if attends else 0, _state_bytes(header, index) if recurrent else 0
    return Layer(dense, experts, values, _slides(header, index), state, expert_tensors)


def _layers(headers: Sequence[Header]) -> list[Layer]:
    header = headers[0]
    count = header.number("{}.block_count")
    if not 0 < count <= _MOST_LAYERS:
        raise StrataError(f"The model's header says that it has {count} layers.\nDownload the file again.")
    by_layer: dict[int, list[TensorInfo]] = {}
    for tensor in (tensor for each in headers for tensor in each.tensors):
        if match := re.match(r"blk\.(\d{1,4})\.", tensor.name):
            by_layer.setdefault(int(match[1]), []).append(tensor)
    return [_layer(header, index, by_layer.get(index, ())) for index in range(count)]


def _own_layers(header: Header) -> int:
    return max(0, header.number("{}.block_count") - header.number("{}.nextn_predict_layers"))


def holds_head(headers: Sequence[Header]) -> bool:
    """Whether the files have the weights of the MTP head that they declare. Some are a head and nothing else."""
    if not headers[0].number("{}.nextn_predict_layers"):
        return False
    own = _own_layers(headers[0])
    return not own or any(t.name == f"blk.{own}.nextn.eh_proj.weight" for each in headers for t in each.tensors)


def _nextn_layers(header: Header, declared: Sequence[Layer]) -> int:
    """How many MTP layers llama.cpp is told of.

    It is 0 if they have no weights, unless a per-layer setting includes them: llama.cpp checks its length.
    """
    count = header.number("{}.block_count")
    checked = (value for key, value in header.metadata.items() if not key.endswith(".sliding_window_pattern"))
    per_layer = any(isinstance(value, tuple) and len(value) == count for value in checked)
    return len(declared) if per_layer or any(layer.dense_bytes for layer in declared) else 0


def vocabulary_size(header: Header) -> int:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return tokens.length if isinstance(tokens, LongArray) else header.number("{}.vocab_size")


def _outside_layers(headers: Sequence[Header]) -> dict[str, int]:
    return {t.name: t.size for each in headers for t in each.tensors if not t.name.startswith("blk.")}


def _beside_the_head(draft: Header) -> int:
    """What else a head's own file loads: an output, and the trunk too if the file is a whole model."""
    sizes = _outside_layers([draft])
    embedding = sizes.pop("token_embd.weight", 0)  # of which a few rows are read, from the mapped file
    sizes.setdefault("output.weight", embedding)
    trunk = _layers([draft])[: _own_layers(draft)]
    return sum(sizes.values()) + sum(layer.dense_bytes + layer.expert_bytes for layer in trunk)


def model_shape(headers: Sequence[Header], draft: Header | None = None, projector_bytes: int = 0) -> ModelShape:
    header, layers, sizes = headers[0], _layers(headers), _outside_layers(headers)
    own = max(1, _own_layers(header))
    draft_layers = _layers([draft])[_own_layers(draft) :] if draft else layers[own:] if holds_head(headers) else []
    hidden, used = header.number("{}.embedding_length"), header.number("{}.expert_used_count")
    width = header.number("{}.expert_feed_forward_length") or header.number("{}.feed_forward_length")
    feed_forward = used * (width + max(hidden, 2 * width)) if used else 3 * width
    streams = header.number("{}.hyper_connection.count", 1)
    return ModelShape(
        layers=tuple(layers[:own]),
        draft_layers=tuple(draft_layers),
        draft_output_bytes=_beside_the_head(draft) if draft else 0,
        nextn_layers=_nextn_layers(header, layers[own:]),
        embedding_bytes=sizes.pop("token_embd.weight", 0),
        output_bytes=sizes.pop("output.weight", 0),
        table_bytes=sizes.pop(TABLE_TENSOR, 0),
        other_bytes=sum(sizes.values()),
        projector_bytes=projector_bytes,
        trained_context=header.number("{}.context_length") or 4096,
        sliding_window=header.number("{}.attention.sliding_window"),
        vocabulary=vocabulary_size(header),
        hidden=hidden,
        activation_width=max(feed_forward, 8 * header.number("{}.ssm.inner_size")) + 2 * hidden * streams,
        experts=header.number("{}.expert_count"),
        experts_used=used,
    )
