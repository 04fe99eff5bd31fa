"""The vision encoder and projector of SmolVLM (Idefics3), as the projector file that llama.cpp's mtmd loads."""

import re
from collections.abc import Iterator

from gguf import GGUFWriter

from strata_cli.packs.convert.checkpoint import Checkpoint, OutputTensor, StoredTensor, UnconvertibleError

_PREFIXES = ("model.vision_model.", "model.connector.")
_LAYER_TENSOR = re.compile(r"encoder\.layers\.(\d+)\.(.+)")
_NAMES = {
    "modality_projection.proj": "mm.model.fc",
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
}
# llama.cpp always preprocesses pictures with these settings, so a checkpoint with others is refused.
_PICTURE_SETTINGS = {
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "do_image_splitting": True,
    "rescale_factor": 1 / 255,
}


def is_vision_tensor(name: str) -> bool:
    return name.startswith(_PREFIXES)


def add_settings(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    vision, pictures = checkpoint.config["vision_config"], checkpoint.settings("preprocessor_config.json")
    if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise UnconvertibleError(f"the vision encoder's {vision['hidden_act']} activation")
    for key, usual in _PICTURE_SETTINGS.items():
        if pictures.get(key, usual) != usual:
            raise UnconvertibleError(f"{key} = {pictures[key]} in preprocessor_config.json")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(checkpoint.config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(checkpoint.config.get("scale_factor", 2))
    # config.json leaves out the settings that have these defaults in transformers.
    writer.add_vision_image_size(vision.get("image_size", 224))
    writer.add_vision_patch_size(vision.get("patch_size", 32))
    writer.add_vision_embedding_length(vision.get("hidden_size", 1152))
    writer.add_vision_feed_forward_length(vision.get("intermediate_size", 3072))
    writer.add_vision_block_count(vision.get("num_hidden_layers", 12))
    writer.add_vision_head_count(vision.get("num_attention_heads", 16))
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_preproc_image_size(pictures["size"]["longest_edge"])
    writer.add_vision_image_mean(pictures["image_mean"])
    writer.add_vision_image_std(pictures["image_std"])


def output_tensors(stored: dict[str, StoredTensor]) -> Iterator[OutputTensor]:
    if not stored:
        raise UnconvertibleError("a vision model whose checkpoint has no vision encoder")
    for name, tensor in stored.items():
        module, _, kind = name.split(".", 2)[2].rpartition(".")
        match = _LAYER_TENSOR.fullmatch(module)
        if (match[2] if match else module) not in _NAMES:
            raise UnconvertibleError(f"the tensor {name}")
        renamed = f"v.blk.{match[1]}.{_NAMES[match[2]]}" if match else _NAMES[module]
        yield OutputTensor(f"{renamed}.{kind}", tensor.shape, tensor.slices, exact=module.startswith("embeddings."))
