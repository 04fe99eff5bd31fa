"""Tiny random models, one for each shape that llama.cpp gives a block of experts."""

from dataclasses import dataclass, field

import gguf
import numpy as np

from tests.support.tiny import CHATML, EXPERTS, HEAD, HIDDEN, LAYERS, USED, WIDTH, Builder

LATENT = 128
_SLIDING = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False] * (LAYERS // 2)}
_HEAD_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
_ATTENTION = {
    "attn_q": (4 * HEAD, HIDDEN), "attn_k": (2 * HEAD, HIDDEN), "attn_v": (2 * HEAD, HIDDEN),
    "attn_output": (HIDDEN, 4 * HEAD),
}  # fmt: skip


def _feed_forward(suffix, *stack, hidden=HIDDEN, roles=("gate", "up")):
    return {f"ffn_{role}{suffix}": (*stack, WIDTH, hidden) for role in roles} | {
        f"ffn_down{suffix}": (*stack, hidden, WIDTH)
    }


def _norms(*names):
    return dict.fromkeys(names, (HIDDEN,))


def _scales(*roles):
    return {f"ffn_{role}_exps.scale": (EXPERTS,) for role in roles}


_ROUTER = {"ffn_gate_inp": (EXPERTS, HIDDEN)}
_ROUTER_BIAS = {"exp_probs_b.bias": (EXPERTS,)}
_PLAIN = _norms("attn_norm", "ffn_norm") | _ATTENTION | _ROUTER | _feed_forward("_exps", EXPERTS)
_LATENT = {"ffn_latent_down": (LATENT, HIDDEN), "ffn_latent_up": (HIDDEN, LATENT)}

_GEMMA = (
    _norms("attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2", "ffn_gate_inp.scale")
    | _norms("post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2")
    | _ATTENTION | _HEAD_NORMS | _ROUTER | _feed_forward("") | _scales("down")
    | {"ffn_gate_up_exps": (EXPERTS, 2 * WIDTH, HIDDEN), "ffn_down_exps": (EXPERTS, HIDDEN, WIDTH)}
)  # fmt: skip
_GEMMA_SETTINGS = _SLIDING | {
    "embedding_length_per_layer_input": 0, "attention.key_length_swa": HEAD, "attention.value_length_swa": HEAD,
}  # fmt: skip

_MAMBA = _norms("attn_norm") | {
    "ssm_in": (2 * 128 + 2 * 32 + 4, HIDDEN), "ssm_conv1d": (128 + 2 * 32, 4), "ssm_dt.bias": (4,), "ssm_a": (4, 1),
    "ssm_d": (4, 1), "ssm_conv1d.bias": (128 + 2 * 32,), "ssm_norm": (1, 128), "ssm_out": (HIDDEN, 128),
}  # fmt: skip


def _nemotron_experts(count):
    return (
        _norms("attn_norm") | _LATENT | {"ffn_gate_inp": (count, HIDDEN), "exp_probs_b.bias": (count,)}
        | _feed_forward("_exps", count, hidden=LATENT, roles=("up",)) | _feed_forward("_shexp", roles=("up",))
    )  # fmt: skip


_KIMI = _norms("attn_norm", "ffn_norm") | _ROUTER | _ROUTER_BIAS | _feed_forward("_exps", EXPERTS)
_KIMI_DELTA = _KIMI | {
    **{f"attn_{name}": (4 * 32, HIDDEN) for name in "qkv"}, **{f"ssm_conv1d_{name}": (4 * 32, 1, 4) for name in "qkv"},
    "ssm_f_a": (32, HIDDEN), "ssm_f_b": (4 * 32, 32), "ssm_beta": (4, HIDDEN), "ssm_a": (4,), "ssm_dt.bias": (4 * 32,),
    "ssm_g": (4 * 32, HIDDEN), "ssm_norm": (32,), "attn_output": (HIDDEN, 4 * 32),
}  # fmt: skip
_KIMI_LATENT_ATTENTION = _KIMI | {
    "attn_q": (4 * HEAD, HIDDEN), "attn_kv_a_norm": (32,), "attn_kv_a_mqa": (32 + 32, HIDDEN), "attn_k_b": (4, 32, 32),
    "attn_v_b": (4, HEAD, 32), "attn_output": (HIDDEN, 4 * HEAD),
}  # fmt: skip


@dataclass(frozen=True)
class Family:
    architecture: str
    layers: list  # the shapes of each one's tensors by name, repeated to fill the model
    settings: dict = field(default_factory=dict)
    expert_type: str = "F32"  # which leaves no rounding to hide a mistake
    others: dict = field(default_factory=dict)  # tensors outside the layers
    up_gain: float = 2  # enough to reach the clamps


FAMILIES = {
    # Merged gate and up, GELU, and a scale for each expert.
    "gemma4": Family("gemma4", [_GEMMA], _GEMMA_SETTINGS, others={"rope_freqs": (HEAD // 2,)}),
    # A type that has no kernel of Strata's, and a scale in the middle of the block.
    "gemma4-q4_1": Family(
        "gemma4", [_GEMMA | _scales("gate_up")], _GEMMA_SETTINGS, "Q4_1", {"rope_freqs": (HEAD // 2,)}
    ),
    # No gate, squared ReLU, narrower inputs than the router's, and layers with no experts or with fewer.
    "nemotron": Family(
        "nemotron_h_moe",
        [
            _MAMBA, _nemotron_experts(EXPERTS) | _scales("up", "down"), _norms("attn_norm") | _ATTENTION,
            _nemotron_experts(6), _MAMBA, _nemotron_experts(EXPERTS),
        ],
        {
            "feed_forward_length": [0, WIDTH] * 3, "attention.head_count_kv": [0, 0, 2, 0, 0, 0], "block_count": 6,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 128, "ssm.state_size": 32, "ssm.time_step_rank": 4, "ssm.group_count": 1,
            "attention.layer_norm_epsilon": 1e-6, "expert_shared_feed_forward_length": WIDTH, "moe_latent_size": LATENT,
        },
    ),
    # Biases, and a clamped and shifted SwiGLU.
    "gpt-oss": Family(
        "gpt-oss",
        [
            _norms("attn_norm", "post_attention_norm", "attn_output.bias") | _ATTENTION | _ROUTER
            | _feed_forward("_exps", EXPERTS)
            | {"attn_sinks": (4,), "ffn_gate_inp.bias": (EXPERTS,), "ffn_down_exps.bias": (EXPERTS, HIDDEN)}
            | {"ffn_gate_exps.bias": (EXPERTS, WIDTH), "ffn_up_exps.bias": (EXPERTS, WIDTH)}
        ],
        {"attention.sliding_window": 16},
        up_gain=4,
    ),
    # The router's weights come first.
    "llama4": Family("llama4", [_PLAIN | _feed_forward("_shexp")], {"interleave_moe_layer_step": 1}),
    # Clamps as operations of their own.
    "step35": Family(
        "step35",
        [_PLAIN | _feed_forward("_shexp")],
        _SLIDING | {"swiglu_clamp_exp": 1.0, "expert_shared_feed_forward_length": WIDTH},
    ),
    # A clamped SwiGLU, as in DeepSeek V4 and GLM 5.
    "maple": Family("maple", [_PLAIN | _HEAD_NORMS], _SLIDING | {"swiglu_clamp_exp": 1.0}),
    # A gated ReLU.
    "smallthinker": Family("smallthinker", [_PLAIN], {"expert_gating_func": 1}),
    # Both halves bounded by tanh.
    "kimi-k3": Family(
        "kimi-k3",
        [_KIMI_DELTA, _KIMI_LATENT_ATTENTION],
        {
            "attention.head_count_kv": [0, 1] * (LAYERS // 2), "attention.key_length_mla": HEAD,
            "attention.value_length_mla": HEAD, "attention.kv_lora_rank": 32, "rope.dimension_count": 32,
            "ssm.conv_kernel": 4, "kda.head_dim": 32, "expert_shared_count": 0, "expert_gating_func": 2,
            "attn_res.block_size": 0, "activation.situ_beta": 2.0, "activation.situ_linear_beta": 3.0,
        },
    ),
    # Values past F16's range, which the graph scales down and back, as in Mistral 4.
    "mellum": Family("mellum", [_PLAIN | _HEAD_NORMS], up_gain=1000),
    # The same with a type whose inputs do pass through F16. The scaling stays, so each product is computed alone.
    "mellum-q5_1": Family("mellum", [_PLAIN | _HEAD_NORMS], expert_type="Q5_1", up_gain=1000),
    # A second, smaller set of experts in each layer.
    "grovemoe": Family(
        "grovemoe",
        [_PLAIN | _HEAD_NORMS | _feed_forward("_chexps", EXPERTS // 2)],
        {"expert_chunk_feed_forward_length": WIDTH, "expert_group_scale": 0.5, "experts_per_group": 2},
    ),
    # A norm on each route's result.
    "muse-spark": Family(
        "muse-spark",
        [
            _PLAIN | _HEAD_NORMS | _LATENT | _ROUTER_BIAS | _feed_forward("_exps", EXPERTS, hidden=LATENT)
            | _norms("post_ffw_norm", "attn_resid_alpha", "attn_resid_beta", "ffn_resid_alpha", "ffn_resid_beta")
            | {"attn_gate": (4 * HEAD, HIDDEN), "ffn_pre_exp_norm": (LATENT,), "ffn_post_exp_norm": (LATENT,)}
        ],
        _SLIDING | {
            "post_norm_epsilon": 1e-6, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0, "logit_scale": 1.0,
            "moe_latent_size": LATENT, "expert_weights_scale": 1.0, "expert_gating_func": 2,
            "expert_weights_norm": True,
        },
    ),
}  # fmt: skip


class FamilyBuilder(Builder):
    def __init__(self, family):
        super().__init__(family.architecture, False, gguf.GGMLQuantizationType[family.expert_type])
        self.family = family

    def add(self, prefix, shapes):
        for short_name, shape in shapes.items():
            name = prefix + short_name + ("" if "." in short_name or short_name in ("ssm_a", "ssm_d") else ".weight")
            if short_name == "ssm_a":
                self.tensors[name] = np.full(shape, -0.05, np.float32)
            elif len(shape) == 1 and not name.endswith(".bias"):
                self.tensors[name] = self.rng.uniform(0.5, 1.5, shape).astype(np.float32)
            else:
                self.noise(name, *shape, gain=self.gain_of(name))

    def gain_of(self, name):
        if name.endswith(".bias") or "gate_inp" in name:
            return 4
        if "_exps" in name:
            return 2 / self.family.up_gain**2 if "down" in name else self.family.up_gain
        return 0.3 if "attn_q." in name else 1

    def settings(self, with_head):
        return {
            "context_length": 4096, "embedding_length": HIDDEN, "block_count": LAYERS, "feed_forward_length": WIDTH,
            "expert_feed_forward_length": WIDTH, "expert_count": EXPERTS, "expert_used_count": USED,
            "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": HEAD,
            "attention.value_length": HEAD, "rope.dimension_count": HEAD,
        } | self.family.settings  # fmt: skip


def write_family(folder, name):
    family = FAMILIES[name]
    builder = FamilyBuilder(family)
    builder.embeddings()
    builder.add("", _norms("output_norm") | family.others)
    for layer in range(family.settings.get("block_count", LAYERS)):
        builder.add(f"blk.{layer}.", family.layers[layer % len(family.layers)])
    return builder.save(folder / f"{name}.gguf", CHATML, with_head=False)
