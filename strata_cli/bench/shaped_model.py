"""Writes a GGUF with the architecture and sizes of Qwen3.8-Flash-Next, and random weights.

Tokens with neighbouring ids have similar embeddings, so counting upwards routes much as a text does: to many of the
same experts as a moment ago.
"""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# ggml's number for each type, its values and bytes per block, and the root mean square of a random code.
_TYPES = {"Q2_0": (42, 64, 18, 1.22), "Q4_0": (2, 32, 18, 4.64), "Q8_0": (8, 32, 34, 73.9)}
_STREAMS, _HEAD, _STATE, _INDEX_HEAD = 4, 256, 128, 128
_TOPICS = 4096  # embeddings that differ; the rest repeat them
_DRIFT = 0.985  # the correlation of neighbours' topics


@dataclass(frozen=True)
class Geometry:
    layers: int  # a multiple of four, since every fourth has attention
    experts: int = 512
    hidden: int = 2560
    width: int = 640
    heads: int = 24
    vocabulary: int = 248_320

    @property
    def expert_bytes(self) -> int:
        return self.layers * self.experts * 3 * self.hidden * self.width // 64 * 18

    @property
    def dense_bytes(self) -> int:
        """Roughly, with the embedding and the output."""
        return self.hidden * (self.vocabulary * 17 // 8 + self.layers * self.heads * 800)


class _Writer:
    def __init__(self, path: Path, geometry: Geometry) -> None:
        self.file, self.size = gguf.GGUFWriter(path, "qwen4exp"), geometry
        self.random = np.random.default_rng(0)
        self._drawn: dict[object, NDArray[np.uint8]] = {}

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self.random.standard_normal(shape, dtype=np.float32)

    def quantized(self, name: str, kind: str, shape: tuple[int, ...], gain: float = 1) -> None:
        """Layers share their arrays, so that writing takes little memory."""
        number, values, block_bytes, spread = _TYPES[kind]
        gguf.GGML_QUANT_SIZES.setdefault(number, (values, block_bytes))  # type: ignore[arg-type]
        key = name.rpartition(".")[2]
        if key not in self._drawn:
            blocks = self.random.integers(256, size=(np.prod(shape) // values, block_bytes), dtype=np.uint8)
            scale = np.float16(gain / spread / shape[-1] ** 0.5)
            blocks[:, :2].view("<f2")[:, 0] = np.where(blocks[:, 0] & 1, scale, -scale)  # so that the mean is zero
            self._drawn[key] = blocks.reshape(*shape[:-1], -1)
        self.file.add_tensor(f"{name}.weight", self._drawn[key], raw_dtype=number)  # type: ignore[arg-type]

    def floats(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self.file.add_tensor(f"{name}.weight", self.normal(rows, columns) * np.float32(gain / columns**0.5))

    def constant(self, name: str, count: int, value: float = 1) -> None:
        self.file.add_tensor(name, np.full(count, value, np.float32))

    def metadata(self) -> None:
        size = self.size
        numbers = {
            "block_count": size.layers, "context_length": 262_144, "embedding_length": size.hidden,
            "feed_forward_length": size.width, "expert_feed_forward_length": size.width,
            "expert_shared_feed_forward_length": size.width, "expert_count": size.experts, "expert_used_count": 10,
            "attention.head_count": size.heads, "attention.head_count_kv": 2, "attention.key_length": _HEAD,
            "attention.value_length": _HEAD, "rope.dimension_count": 64, "full_attention_interval": 4,
            "attention.indexer.head_count": 4, "attention.indexer.key_length": _INDEX_HEAD,
            "attention.indexer.top_k": 2048, "ssm.conv_kernel": 4, "ssm.state_size": _STATE,
            "ssm.group_count": size.heads * 2 // 3, "ssm.time_step_rank": size.heads * 2,
            "ssm.inner_size": size.heads * 2 * _STATE, "hyper_connection.count": _STREAMS,
            "hyper_connection.low_rank": size.hidden // 8,
        }  # fmt: skip
        for key, number in numbers.items():
            self.file.add_uint32(f"qwen4exp.{key}", number)
        self.file.add_array("qwen4exp.rope.dimension_sections", [11, 11, 10, 0])
        self.file.add_array("qwen4exp.attention.compress_ratios", [0, 0, 0, 4] * (size.layers // 4))
        self.file.add_layer_norm_rms_eps(1e-6)
        fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        words = size.vocabulary - len(fixed)
        self.file.add_tokenizer_model("llama")
        self.file.add_token_list(fixed + [f"▁{number}" for number in range(words)])
        self.file.add_token_types([2, 3, 3] + [6] * 256 + [1] * words)

    def embedding(self) -> None:
        topics = self.normal(_TOPICS, self.size.hidden)
        for token in range(1, _TOPICS):
            topics[token] = _DRIFT * topics[token - 1] + (1 - _DRIFT**2) ** 0.5 * topics[token]
        kind = gguf.GGMLQuantizationType.Q8_0
        rows = gguf.quantize(0.8 * topics + 0.6 * self.normal(*topics.shape), kind)
        self.file.add_tensor("token_embd.weight", rows[np.arange(self.size.vocabulary) % _TOPICS], raw_dtype=kind)

    def mixer(self, name: str) -> None:
        wide, rank = _STREAMS * self.size.hidden, self.size.hidden // 8
        self.constant(f"{name}_norm.weight", wide)
        self.quantized(f"{name}_down", "Q8_0", (rank, wide))
        self.quantized(f"{name}_up", "Q8_0", (wide, rank), 0.05)

    def attention(self, block: str) -> None:
        hidden, heads = self.size.hidden, self.size.heads
        for name, rows in {"q": 2 * heads, "k": 2, "v": 2}.items():
            self.quantized(f"{block}.attn_{name}", "Q4_0", (rows * _HEAD, hidden))
        self.quantized(f"{block}.attn_output", "Q4_0", (hidden, heads * _HEAD), 0.05)
        for name, rows in {"q": 4, "k": 1}.items():
            self.constant(f"{block}.attn_{name}_norm.weight", _HEAD)
            self.floats(f"{block}.indexer.{name}_proj", rows * _INDEX_HEAD, hidden)
            self.constant(f"{block}.indexer.{name}_norm.weight", _INDEX_HEAD)

    def delta_net(self, block: str) -> None:
        hidden, heads = self.size.hidden, self.size.heads * 2
        inner, channels = heads * _STATE, (heads + heads // 3 * 2) * _STATE
        self.quantized(f"{block}.attn_qkv", "Q4_0", (channels, hidden))
        self.quantized(f"{block}.attn_gate", "Q4_0", (inner, hidden))
        self.quantized(f"{block}.ssm_out", "Q4_0", (hidden, inner), 0.05)
        self.floats(f"{block}.ssm_alpha", heads, hidden)
        self.floats(f"{block}.ssm_beta", heads, hidden)
        self.floats(f"{block}.ssm_conv1d", channels, 4)
        self.constant(f"{block}.ssm_a", heads, -0.05)
        self.constant(f"{block}.ssm_dt.bias", heads, 0)
        self.constant(f"{block}.ssm_norm.weight", _STATE)

    def experts(self, block: str) -> None:
        """The routed ones write enough to the residual stream for a wrong one to show in the logits."""
        hidden, width, experts = self.size.hidden, self.size.width, self.size.experts
        self.floats(f"{block}.ffn_gate_inp", experts, hidden)
        self.constant(f"{block}.ffn_gate_inp_shexp.weight", hidden, 0)
        for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            gain = 16 / self.size.layers**0.5 if name == "down" else 1
            self.quantized(f"{block}.ffn_{name}_exps", "Q2_0", (experts, *shape), gain)
            self.quantized(f"{block}.ffn_{name}_shexp", "Q4_0", shape, 0.5)


def write_shaped_model(path: Path, geometry: Geometry) -> None:
    writer = _Writer(path, geometry)
    writer.metadata()
    writer.embedding()
    writer.quantized("output", "Q8_0", (geometry.vocabulary, geometry.hidden))
    writer.mixer("output_hc")
    for layer in range(geometry.layers):
        block = f"blk.{layer}"
        for name in ("hc_attn", "hc_ffn"):
            writer.mixer(f"{block}.{name}")
            writer.floats(f"{block}.{name}_inject", _STREAMS, _STREAMS * geometry.hidden)
        (writer.attention if layer % 4 == 3 else writer.delta_net)(block)
        writer.experts(block)
    try:
        writer.file.write_header_to_file()
        writer.file.write_kv_data_to_file()
        writer.file.write_tensors_to_file()
    finally:
        writer.file.close()
