"""Qwen3.8-Flash-Next in Q2_0 as a header over a hole: its real tensors' sizes, in a file that takes no disk."""

import math
import os

import gguf

from strata_cli.packs.header import TYPES

HIDDEN, WIDTH, EXPERTS, VOCABULARY, STREAMS, RANK, LAYERS = 2560, 640, 512, 248_320, 4, 320, 48
_TYPES = {name: (number, weights, size) for number, (name, weights, size) in TYPES.items()}
_TABLE_HEADS, _TABLE_ROWS = 16, 20_000_003
_SETTINGS = {
    "context_length": 262_144, "embedding_length": HIDDEN, "vocab_size": VOCABULARY, "feed_forward_length": WIDTH,
    "expert_count": EXPERTS, "expert_used_count": 10, "expert_feed_forward_length": WIDTH,
    "expert_shared_feed_forward_length": WIDTH, "hyper_connection.count": STREAMS, "hyper_connection.low_rank": RANK,
    "full_attention_interval": 4, "attention.head_count": 24, "attention.head_count_kv": 2, "attention.key_length": 256,
    "attention.value_length": 256, "attention.indexer.head_count": 4, "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.inner_size": 6144, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 48,
    "ssm.conv_kernel": 4,
}  # fmt: skip
_TABLE_SETTINGS = {
    "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": _TABLE_HEADS // 2, "ple.conv_kernel": 4,
    "ple.eos_token_id": 2, "embedding_length_per_layer_input": 160,
}  # fmt: skip


def _mixer(name):
    wide = STREAMS * HIDDEN
    return {f"{name}_norm": ("F32", wide), f"{name}_down": ("BF16", RANK, wide), f"{name}_up": ("BF16", wide, RANK)}


def _attention(kind):
    return {
        "attn_q": (kind, 12288, HIDDEN), "attn_k": (kind, 512, HIDDEN), "attn_v": (kind, 512, HIDDEN),
        "attn_output": (kind, HIDDEN, 6144), "attn_q_norm": ("F32", 256), "attn_k_norm": ("F32", 256),
        "indexer.q_proj": ("BF16", 512, HIDDEN), "indexer.k_proj": ("BF16", 128, HIDDEN),
        "indexer.q_norm": ("F32", 128), "indexer.k_norm": ("F32", 128),
    }  # fmt: skip


def _delta_net(kind):
    return {
        "attn_qkv": (kind, 10240, HIDDEN), "attn_gate": (kind, 6144, HIDDEN), "ssm_out": (kind, HIDDEN, 6144),
        "ssm_beta": ("BF16", 48, HIDDEN), "ssm_alpha": ("BF16", 48, HIDDEN), "ssm_conv1d": ("F32", 10240, 4),
        "ssm_dt.bias": ("F32", 48), "ssm_a": ("F32", 48), "ssm_norm": ("F32", 128),
    }  # fmt: skip


def _layer(number, mixing, kind, expert_kind):
    tensors = mixing | {"ffn_gate_inp": ("BF16", EXPERTS, HIDDEN), "ffn_gate_inp_shexp": ("F32", HIDDEN)}
    for name in ("hc_attn", "hc_ffn"):
        tensors |= _mixer(name) | {f"{name}_inject": ("BF16", STREAMS, STREAMS * HIDDEN)}
    for role, shape in (("gate", (WIDTH, HIDDEN)), ("up", (WIDTH, HIDDEN)), ("down", (HIDDEN, WIDTH))):
        tensors |= {f"ffn_{role}_shexp": (kind, *shape), f"ffn_{role}_exps": (expert_kind, EXPERTS, *shape)}
    return {f"blk.{number}.{name}": tensor for name, tensor in tensors.items()}


def _write(path, architecture, settings, tensors, hashing=(), with_tokenizer=False):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    for key, values in dict(hashing).items():
        writer.add_key_value(f"{architecture}.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama" if with_tokenizer else "none")
    if with_tokenizer:
        fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_token_list(fixed + [f"▁{number}" for number in range(VOCABULARY - len(fixed))])
    total = 0
    for name, (kind, *shape) in tensors.items():
        number, weights, size = _TYPES[kind]
        size *= math.prod(shape) // weights
        total += size + writer.data_alignment
        suffix = "" if name.endswith(("bias", "ssm_a")) else ".weight"
        writer.add_tensor_info(name + suffix, shape, None, size, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)
    return path


def write_flagship(folder, with_tokenizer=False):
    """Returns the model's file, its MTP head's in Q8_0, and its projector's. To be run, it needs a tokenizer."""
    tensors = {"token_embd": ("Q6_K", VOCABULARY, HIDDEN), "output": ("Q6_K", VOCABULARY, HIDDEN)}
    tensors |= _mixer("output_hc") | {"per_layer_token_embd": ("Q4_0", _TABLE_HEADS * _TABLE_ROWS, 160)}
    tensors |= {"blk.1.ple_key": ("Q4_0", STREAMS * HIDDEN, HIDDEN), "blk.1.ple_value": ("BF16", HIDDEN, HIDDEN)}
    tensors |= {f"blk.1.ple_norm_{name}": ("F32", STREAMS * HIDDEN) for name in ("key", "query", "conv")}
    tensors |= {"blk.1.ple_conv1d": ("F32", STREAMS * HIDDEN, 4)}
    for number in range(LAYERS):
        tensors |= _layer(number, (_attention if number % 4 == 3 else _delta_net)("Q3_K"), "Q4_0", "Q2_0")
    ratios = [0, 0, 0, 4] * (LAYERS // 4)
    hashing = {
        "ple.layer_multipliers": [3, 5, 7],
        "ple.head_offsets": [head * _TABLE_ROWS for head in range(_TABLE_HEADS)],
        "ple.head_vocab_sizes": [_TABLE_ROWS] * _TABLE_HEADS,
    }
    settings = _SETTINGS | _TABLE_SETTINGS | {"block_count": LAYERS, "attention.compress_ratios": ratios}
    model = _write(folder / "flagship.gguf", "qwen4exp", settings, tensors, hashing, with_tokenizer)

    own = {"nextn.eh_proj": ("Q8_0", HIDDEN, 2 * HIDDEN), "nextn.enorm": ("F32", HIDDEN)}
    own |= {"nextn.hnorm": ("F32", STREAMS * HIDDEN)} | _mixer("nextn.hc_head")
    tensors = dict.fromkeys(("token_embd", "output"), ("Q8_0", VOCABULARY, HIDDEN))
    tensors |= _layer(LAYERS, _attention("Q8_0") | own, "Q8_0", "Q8_0")
    settings = {"block_count": LAYERS + 1, "nextn_predict_layers": 1, "attention.compress_ratios": [*ratios, 4]}
    head = _write(folder / "head.gguf", "qwen4exp", _SETTINGS | settings, tensors)
    return model, head, _write(folder / "projector.gguf", "clip", {}, {"v.all": ("BF16", 450_000, 1000)})
