"""Tiny models for the plan and the draft heads: each kind of cache, and each way that a head is published."""

from dataclasses import replace

import numpy as np

from tests.support.families import FAMILIES, Family, FamilyBuilder
from tests.support.tiny import CHAIN, CHATML, EXPERTS, HEAD, HIDDEN, LAYERS, WIDTH

_MOE = FAMILIES["smallthinker"].layers[0]
_FEED_FORWARD = {"ffn_gate": (WIDTH, HIDDEN), "ffn_up": (WIDTH, HIDDEN), "ffn_down": (HIDDEN, WIDTH)}
_DENSE = {name: shape for name, shape in _MOE.items() if EXPERTS not in shape} | _FEED_FORWARD
_SHARED_EXPERT = {f"{name}_shexp": shape for name, shape in _FEED_FORWARD.items()}
_LATENT = (
    {name: shape for name, shape in _MOE.items() if name not in ("attn_k", "attn_v")} | _SHARED_EXPERT
    | {"attn_kv_a_norm": (96,), "attn_kv_a_mqa": (96 + 32, HIDDEN), "attn_k_b": (4, 96, 32), "attn_v_b": (4, HEAD, 96)}
)  # fmt: skip
_LATENT_SETTINGS = {
    "attention.head_count_kv": 1, "attention.key_length": 96 + 32, "attention.value_length": 96,
    "attention.key_length_mla": HEAD, "attention.value_length_mla": HEAD, "attention.kv_lora_rank": 96,
    "attention.q_lora_rank": 0, "rope.dimension_count": 32, "expert_shared_count": 1,
}  # fmt: skip

CACHES = {
    "dense": Family("llama", [_DENSE], {"expert_count": 0, "expert_used_count": 0}),
    "hybrid": FAMILIES["nemotron"],
    "sliding": FAMILIES["gemma4"],
    "latent": Family("deepseek2", [_LATENT], _LATENT_SETTINGS),
}

# llama.cpp has no graph for this architecture's head, and yet wants its weights.
BAILING = Family(
    "bailingmoe2",
    [
        {name: shape for name, shape in _MOE.items() if name not in ("attn_q", "attn_k", "attn_v")} | _SHARED_EXPERT
        | {"attn_qkv": (8 * HEAD, HIDDEN), "attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    ],
    {"expert_shared_count": 1, "expert_gating_func": 2},
)  # fmt: skip
_NEXT_TOKEN = {"nextn.eh_proj.weight": (HIDDEN, 2 * HIDDEN), "nextn.enorm.weight": (HIDDEN,)}
_NEXT_TOKEN |= {"nextn.hnorm.weight": (HIDDEN,)}


def write_variant(path, family, *, chain=False, declared=0, held=0, **settings):
    """`declared` next-token layers follow the model's own, and the file has weights for `held` of them."""
    layers = family.settings.get("block_count", LAYERS)
    settings |= {"block_count": layers + declared, "nextn_predict_layers": declared} if declared else {}
    builder = FamilyBuilder(replace(family, settings=family.settings | settings))
    builder.chain = chain
    builder.embeddings()
    builder.tensors["token_embd.weight"] *= 16 if chain else 1  # so that it outweighs what the layers add
    builder.add("", {"output_norm": (HIDDEN,)} | family.others)
    for layer in range(layers + held):
        builder.add(f"blk.{layer}.", family.layers[layer % len(family.layers)])
    for layer in range(layers, layers + held):
        builder.add(f"blk.{layer}.", _NEXT_TOKEN | ({"layer_output_norm": (HIDDEN,)} if family is BAILING else {}))
    return builder.save(path, CHATML, with_head=False)


def write_gemma_head(path):
    """Gemma 4's assistant, for a model that writes CHAIN. It trusts the hidden state over the token."""
    narrow, gemma = HIDDEN // 2, CACHES["sliding"]
    settings = {"block_count": 2, "nextn_predict_layers": 2, "embedding_length": narrow, "embedding_length_out": HIDDEN}
    settings |= {"expert_count": 0, "expert_used_count": 0, "attention.sliding_window_pattern": [True, False]}
    builder = FamilyBuilder(Family("gemma4-assistant", [], gemma.settings | settings))
    norms = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (narrow,))
    layer = norms | {"attn_q": (4 * HEAD, narrow), "attn_output": (narrow, 4 * HEAD), "attn_q_norm": (HEAD,)}
    layer |= {"ffn_gate": (WIDTH, narrow), "ffn_up": (WIDTH, narrow), "ffn_down": (narrow, WIDTH)}
    for number in range(2):
        builder.add(f"blk.{number}.", layer | {"layer_output_scale": (1,)})
    builder.add("", {"output_norm": (narrow,)} | gemma.others)
    step, output = np.zeros((narrow, HIDDEN), np.float32), np.zeros((len(builder.tokens), narrow), np.float32)
    for place in range(len(CHAIN)):
        step[(place + 1) % len(CHAIN), place] = 20
        output[ord(CHAIN[(place + 1) % len(CHAIN)]), place] = 2
    builder.tensors["token_embd.weight"] = output
    builder.tensors["nextn.pre_projection.weight"] = np.hstack([np.zeros_like(step), step])
    builder.tensors["nextn.post_projection.weight"] = np.eye(HIDDEN, narrow, dtype=np.float32)
    return builder.save(path, CHATML, with_head=False)


def write_tapping_head(path, architecture):
    """As EAGLE-3, DFlash and DSpark heads declare themselves."""
    return write_variant(path, replace(CACHES["dense"], architecture=architecture), target_layers=[0, 1, 2])
