"""The settings and tensors of the Llama and GraniteMoE families, under the names that llama.cpp uses."""

import math
import re
from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from strata_cli.packs.convert.checkpoint import Floats, Json, OutputTensor, StoredTensor, UnconvertibleError

_LAYER_TENSOR = re.compile(r"layers\.(\d+)\.(.+)")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}
# The kinds of RoPE scaling that can be converted, and the settings that each may have.
_ROPE_SETTINGS = {
    "default": {"original_max_position_embeddings"},
    "linear": {"original_max_position_embeddings", "factor"},
    "llama3": {"original_max_position_embeddings", "factor", "low_freq_factor", "high_freq_factor"},
}


def head_size_of(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Json) -> Json:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if rope["rope_type"] not in _ROPE_SETTINGS:
        raise UnconvertibleError(f"{rope['rope_type']} RoPE scaling")
    known = {"rope_theta", "rope_type", "type", *_ROPE_SETTINGS[rope["rope_type"]]}
    for key, value in rope.items():
        if key not in known and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise UnconvertibleError(f"the RoPE setting {key} in config.json")
    return rope


def add_settings(writer: GGUFWriter, config: Json) -> None:
    rope, heads = _rope(config), config["num_attention_heads"]
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size_of(config))
    writer.add_value_length(head_size_of(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size_of(config))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _rope_divisors(rope: Json, head_size: int) -> Floats:
    """Llama 3 slows the long wavelengths by `factor`, leaves the short ones, and blends those in between."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)


def _with_adjacent_pairs(name: str, stored: StoredTensor, head_size: int) -> OutputTensor:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""

    def slices() -> Iterator[Floats]:
        for rows in stored.slices(head_size):
            yield rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2)

    return OutputTensor(name, stored.shape, slices)


def _half_of_experts(name: str, stored: StoredTensor, half: int) -> OutputTensor:
    experts, rows, columns = stored.shape
    part = slice(half * rows // 2, (half + 1) * rows // 2)
    return OutputTensor(name, (experts, rows // 2, columns), lambda: (some[:, part] for some in stored.slices()))


def short_name(stored_name: str) -> str:
    return stored_name.removeprefix("model.").removeprefix("text_model.")


def is_derived(stored_name: str) -> bool:
    """Older checkpoints store RoPE's frequencies, which follow from the settings."""
    return stored_name.endswith("rotary_emb.inv_freq")


def _translate(stored_name: str, stored: StoredTensor, config: Json) -> Iterator[OutputTensor]:
    module, _, kind = short_name(stored_name).rpartition(".")
    prefix = ""
    if match := _LAYER_TENSOR.fullmatch(module):
        prefix, module = f"blk.{match[1]}.", match[2]
    name = _NAMES[module]
    if name == "ffn_gate_up_exps":
        yield _half_of_experts(f"{prefix}ffn_gate_exps.{kind}", stored, 0)
        yield _half_of_experts(f"{prefix}ffn_up_exps.{kind}", stored, 1)
    elif name in ("attn_q", "attn_k"):
        yield _with_adjacent_pairs(f"{prefix}{name}.{kind}", stored, head_size_of(config))
    else:
        yield OutputTensor(f"{prefix}{name}.{kind}", stored.shape, stored.slices, exact=name == "ffn_gate_inp")


def output_tensors(stored: dict[str, StoredTensor], config: Json) -> Iterator[OutputTensor]:
    rope = _rope(config)
    if rope["rope_type"] == "llama3":
        divisors = _rope_divisors(rope, head_size_of(config))
        yield OutputTensor("rope_freqs.weight", divisors.shape, lambda: iter([divisors]))
    for name, tensor in stored.items():
        if not is_derived(name):
            yield from _translate(name, tensor, config)
