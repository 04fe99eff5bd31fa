"""A Llama of one layer with random weights, as transformers saves it."""

import json
import struct

import numpy as np

WORDS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
SIZE, VOCABULARY = 64, len(WORDS) + 4  # a few embeddings are spare


def llama_tensors(seed):
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (SIZE, SIZE) for name in matrices}
    shapes |= {f"model.layers.0.{name}_layernorm": (SIZE,) for name in ("input", "post_attention")}
    shapes |= {"model.norm": (SIZE,), "model.embed_tokens": (VOCABULARY, SIZE), "lm_head": (VOCABULARY, SIZE)}
    rng = np.random.default_rng(seed)
    return {f"{name}.weight": rng.normal(0, 0.3, shape) for name, shape in shapes.items()}


def safetensors_bytes(tensors):
    entries, data = {}, b""
    for name, values in tensors.items():
        start, data = len(data), data + values.astype("<f4").tobytes()
        entries[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + data


def checkpoint_bytes(seed=0, tensors=None, **changes):
    """By file name. `tensors` are added, or dropped if None. Each other argument is laid over the JSON of its name."""
    settings = {
        "config": {
            "model_type": "llama", "hidden_size": SIZE, "intermediate_size": SIZE, "num_hidden_layers": 1,
            "num_attention_heads": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        },
        "tokenizer": {
            "model": {"type": "BPE", "byte_fallback": True, "vocab": {w: n for n, w in enumerate(WORDS)}, "merges": []},
            "added_tokens": [{"id": number, "content": WORDS[number], "special": True} for number in range(3)],
        },
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>"},
    }  # fmt: skip
    files = {
        f"{name}.json": json.dumps(settings.get(name, {}) | changes.get(name, {})).encode()
        for name in settings | changes
    }
    weights = {name: values for name, values in (llama_tensors(seed) | (tensors or {})).items() if values is not None}
    return files | {"model.safetensors": safetensors_bytes(weights)}


def write_checkpoint(folder, seed=0, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in checkpoint_bytes(seed, **changes).items():
        (folder / name).write_bytes(data)
    return folder
