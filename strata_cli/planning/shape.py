"""What a model needs memory for, worked out from its headers alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import Header, LongArray, TensorInfo

EXPERT_TENSOR = r"blk\.(\d+)\.ffn_(gate|up|down|gate_up)_exps\.weight"
TABLE_TENSOR = "per_layer_token_embd.weight"
_MOST_LAYERS = 512  # llama.cpp's limit
_SLIDING_EVERY_OTHER_LAYER = ("gpt-oss", "gemma2")


@dataclass(frozen=True)
class Layer:
    dense_bytes: int
    expert_bytes: int
    kv_values: int  # per token
    sliding: bool
    state_bytes: int  # per sequence, in a recurrent layer


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[Layer, ...]
    draft_layers: tuple[Layer, ...]  # of an MTP head
    embedding_bytes: int
    output_bytes: int  # 0 if the embedding doubles as the output
    table_bytes: int
    projector_bytes: int
    trained_context: int
    sliding_window: int
    vocabulary: int
    hidden: int
    activation_width: int  # floats per token that are alive at once in a layer
    experts: int
    experts_used: int

    @property
    def expert_bytes(self) -> int:
        return sum(layer.expert_bytes for layer in self.layers)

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
    return value if isinstance(value, int) else default


def _layer(header: Header, index: int, tensors: Sequence[TensorInfo]) -> Layer:
    experts = sum(tensor.size for tensor in tensors if re.fullmatch(EXPERT_TENSOR, tensor.name))
    dense = sum(tensor.size for tensor in tensors) - experts
    if any(".ssm_" in tensor.name for tensor in tensors):
        inner, state = header.number("{}.ssm.inner_size"), header.number("{}.ssm.state_size")
        channels = inner + 2 * header.number("{}.ssm.group_count") * state
        return Layer(
            dense, experts, 0, False, 4 * (state * inner + (header.number("{}.ssm.conv_kernel", 1) - 1) * channels)
        )
    heads = _per_layer(header, "attention.head_count", index, 1)
    key = header.number("{}.attention.key_length", header.number("{}.embedding_length") // max(heads, 1))
    value = 0 if header.number("{}.attention.kv_lora_rank") else header.number("{}.attention.value_length", key)
    values = _per_layer(header, "attention.head_count_kv", index, heads) * (key + value)
    values += 2 * header.number("{}.attention.indexer.key_length")
    return Layer(dense, experts, values, header.architecture in _SLIDING_EVERY_OTHER_LAYER and index % 2 == 0, 0)


def _layers(headers: Sequence[Header]) -> tuple[list[Layer], list[Layer]]:
    """The model's own layers, and those of its MTP head that the files have weights for."""
    header = headers[0]
    count = header.number("{}.block_count")
    if not 0 < count <= _MOST_LAYERS:
        raise StrataError(f"The model's header says that it has {count} layers.\nDownload the file again.")
    by_layer: dict[int, list[TensorInfo]] = {}
    for tensor in (tensor for each in headers for tensor in each.tensors):
        if match := re.match(r"blk\.(\d{1,4})\.", tensor.name):
            by_layer.setdefault(int(match[1]), []).append(tensor)
    layers = [_layer(header, index, by_layer.get(index, ())) for index in range(count)]
    own = max(1, count - header.number("{}.nextn_predict_layers"))
    return layers[:own], [layer for layer in layers[own:] if layer.dense_bytes]


def model_shape(headers: Sequence[Header], draft: Header | None = None, projector_bytes: int = 0) -> ModelShape:
    header = headers[0]
    sizes = {tensor.name: tensor.size for each in headers for tensor in each.tensors}
    layers, draft_layers = _layers(headers)
    if draft:
        # A separate head brings its own copy of the embedding and the output.
        own = sum(tensor.size for tensor in draft.tensors if not tensor.name.startswith("blk."))
        draft_layers = [*_layers([draft])[1], Layer(own, 0, 0, False, 0)]
    hidden, used = header.number("{}.embedding_length"), header.number("{}.expert_used_count")
    width = header.number("{}.expert_feed_forward_length") or header.number("{}.feed_forward_length")
    feed_forward = used * (width + max(hidden, 2 * width)) if used else 3 * width
    streams = header.number("{}.hyper_connection.count", 1)
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return ModelShape(
        layers=tuple(layers),
        draft_layers=tuple(draft_layers),
        embedding_bytes=sizes.get("token_embd.weight", 0),
        output_bytes=sizes.get("output.weight", 0),
        table_bytes=sizes.get(TABLE_TENSOR, 0),
        projector_bytes=projector_bytes,
        trained_context=header.number("{}.context_length") or 4096,
        sliding_window=header.number("{}.attention.sliding_window"),
        vocabulary=tokens.length if isinstance(tokens, LongArray) else 0,
        hidden=hidden,
        activation_width=max(feed_forward, 8 * header.number("{}.ssm.inner_size")) + 2 * hidden * streams,
        experts=header.number("{}.expert_count"),
        experts_used=used,
    )
