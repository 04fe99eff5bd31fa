"""Roughly the header that a model will have once converted, for planning before its weights are fetched."""

from gguf import PoolingType

from strata_cli.packs.convert import bert
from strata_cli.packs.convert.checkpoint import Json
from strata_cli.packs.header import Header, LongArray, TensorInfo


def preview_header(config: Json, size: int) -> Header:
    """`size` is the expected size of the file. It is shared among the tensors by their numbers of weights."""
    hidden, width, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    heads, experts, vocabulary = config["num_attention_heads"], config.get("num_local_experts", 0), config["vocab_size"]
    kv_heads = config.get("num_key_value_heads") or heads
    weights = {
        "token_embd": vocabulary * hidden,
        "output": 0 if config.get("tie_word_embeddings") else vocabulary * hidden,
    }
    for layer in range(min(layers, 1024)):
        weights[f"blk.{layer}.attn_qkv"] = 2 * hidden * hidden * (heads + kv_heads) // heads
        weights[f"blk.{layer}.ffn_up{'_exps' if experts else ''}"] = 3 * hidden * width * (experts or 1)
    total = sum(weights.values())
    tensors = tuple(
        TensorInfo(f"{name}.weight", (count,), "", 0, size * count // total) for name, count in weights.items()
    )
    settings = {
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": hidden,
        "feed_forward_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": config.get("head_dim") or hidden // heads,
        "expert_count": experts,
        "expert_used_count": config.get("num_experts_per_tok", 0),
    }
    if config["model_type"] in bert.MODEL_TYPES:
        settings["attention.causal"] = False
        settings["pooling_type"] = int(PoolingType.RANK if bert.is_reranker(config) else PoolingType.MEAN)
    metadata = {f"{config['model_type']}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": config["model_type"], "tokenizer.ggml.tokens": LongArray(vocabulary)}
    return Header(metadata, tensors, 0)
