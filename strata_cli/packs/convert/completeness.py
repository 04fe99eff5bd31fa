"""Refuses a checkpoint with a setting or a tensor that conversion would drop, or without one that it needs."""

from collections.abc import Iterable

import numpy as np

from strata_cli.base.errors import StrataError
from strata_cli.packs.convert.checkpoint import Json, StoredTensor, UnconvertibleError
from strata_cli.packs.convert.language_model import head_size_of, is_derived, short_name

Shapes = dict[str, tuple[int, ...]]

MOST_LAYERS = 1024

# Settings that change what a model computes, and the value that each must have if it is there.
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "qk_layer_norms": False,
    "is_causal": True,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "shared_intermediate_size": 0,
}
_GRANITE_SCALES = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier")


def check_config(whole: Json, language: Json) -> None:
    """`whole` is all of config.json. `language` is its text_config in a vision model, and otherwise the same."""
    for config in (whole, language):
        for key, usual in _FIXED_SETTINGS.items():
            if config.get(key) not in (None, usual):
                raise UnconvertibleError(f"{key} = {config[key]} in config.json")
    if "AutoModel" in str(whole.get("auto_map")):
        raise UnconvertibleError("a model with code of its own (auto_map in config.json)")
    for architecture in whole.get("architectures") or ():
        if not str(architecture).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UnconvertibleError(f"a {architecture}, which doesn't generate text")
    if language.get("sliding_window") not in (None, language.get("max_position_embeddings")):
        raise UnconvertibleError("sliding_window in config.json")
    for key in _GRANITE_SCALES if language["model_type"] == "llama" else ():
        if language.get(key) not in (None, 1):
            raise UnconvertibleError(f"{key} in the config.json of a Llama model")


def _linear(name: str, rows: int, columns: int, has_bias: object) -> Shapes:
    weight: Shapes = {f"{name}.weight": (rows, columns)}
    return weight | {f"{name}.bias": (rows,)} if has_bias else weight


def _layer_shapes(config: Json) -> Shapes:
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    queries, keys = heads * head_size_of(config), (config.get("num_key_value_heads") or heads) * head_size_of(config)
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    for name, shape in attention.items():
        shapes |= _linear(f"self_attn.{name}_proj", *shape, config.get("attention_bias"))
    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        return shapes | {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, width),
        }
    for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
        shapes |= _linear(f"mlp.{name}_proj", *shape, config.get("mlp_bias"))
    return shapes


def _expected_shapes(config: Json) -> Shapes:
    if config["num_hidden_layers"] > MOST_LAYERS:
        raise UnconvertibleError(f"more than {MOST_LAYERS} layers")
    table, layer = (config["vocab_size"], config["hidden_size"]), _layer_shapes(config)
    shapes: Shapes = {"embed_tokens.weight": table, "lm_head.weight": table, "norm.weight": (config["hidden_size"],)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def check_shapes(tensors: dict[str, StoredTensor], expected: Shapes, optional: Iterable[str] = ()) -> None:
    for name, tensor in tensors.items():
        if name not in expected:
            raise UnconvertibleError(f"the tensor {name}, which has no place in the model that config.json describes")
        if tensor.shape != expected[name]:
            raise UnconvertibleError(
                f"the tensor {name}: it is {tensor.shape}, and config.json makes it {expected[name]}"
            )
    if missing := expected.keys() - tensors.keys() - set(optional):
        raise StrataError(f"The checkpoint lacks the tensor {min(missing)}.\nSave or download it again.")


def check_tensors(stored: dict[str, StoredTensor], config: Json) -> None:
    tensors = {short_name(name): tensor for name, tensor in stored.items() if not is_derived(name)}
    is_tied = config.get("tie_word_embeddings")
    check_shapes(tensors, _expected_shapes(config), optional=["lm_head.weight"] if is_tied else [])
    if is_tied and (head := tensors.get("lm_head.weight")):
        pairs = zip(head.slices(), tensors["embed_tokens.weight"].slices(), strict=True)
        if not all(np.array_equal(*pair) for pair in pairs):
            raise UnconvertibleError("tie_word_embeddings in config.json, with an lm_head that has other weights")
