"""The settings and tensors of BERT, RoBERTa, XLM-RoBERTa and DistilBERT, which llama.cpp runs as one architecture."""

import re
from collections.abc import Iterator

from gguf import GGUFWriter, PoolingType

from strata_cli.packs.convert.checkpoint import Checkpoint, Floats, Json, OutputTensor, StoredTensor, UnconvertibleError
from strata_cli.packs.convert.completeness import MOST_LAYERS, Shapes, check_shapes
from strata_cli.packs.convert.files import POOLING_CONFIG

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert")

_DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}
_FIXED_SETTINGS = {
    "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (),
    "auto_map": (),
}
_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    **dict.fromkeys(("attention.self.query", "attention.q_lin"), "attn_q"),
    **dict.fromkeys(("attention.self.key", "attention.k_lin"), "attn_k"),
    **dict.fromkeys(("attention.self.value", "attention.v_lin"), "attn_v"),
    **dict.fromkeys(("attention.output.dense", "attention.out_lin"), "attn_output"),
    **dict.fromkeys(("attention.output.LayerNorm", "sa_layer_norm"), "attn_output_norm"),
    **dict.fromkeys(("intermediate.dense", "ffn.lin1"), "ffn_up"),
    **dict.fromkeys(("output.dense", "ffn.lin2"), "ffn_down"),
    **dict.fromkeys(("output.LayerNorm", "output_layer_norm"), "layer_output_norm"),
    **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}
_STORED_NAME = re.compile(
    r"((bert|roberta|distilbert)\.)?((encoder|transformer)\.layer\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<kind>\w+)"
)
_KINDS = {"gamma": "weight", "beta": "bias"}  # as the first checkpoints call a norm's
# The heads that a model was trained with. No vector depends on them.
_UNUSED = re.compile(r"(cls|lm_head|vocab_(transform|layer_norm|projector))\..*")
_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


def is_reranker(config: Json) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def bert_config(config: Json) -> Json:
    """The settings under BERT's names, if the model can be converted."""
    config = {_DISTILBERT_SETTINGS.get(key, key): value for key, value in config.items()}
    for key, allowed in _FIXED_SETTINGS.items():
        if config.get(key) not in (None, *allowed):
            raise UnconvertibleError(f"{key} = {config[key]} in config.json")
    for name in config.get("architectures") or ():
        if not str(name).endswith(("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")):
            raise UnconvertibleError(f"a {name}, which neither embeds nor reranks")
    if is_reranker(config) and config["model_type"] == "distilbert":
        raise UnconvertibleError("DistilBERT's classifier")
    labels = config.get("id2label")
    if is_reranker(config) and (len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)) != 1:
        raise UnconvertibleError("a classifier with several labels: a reranker gives one score")
    return config


def _unused_positions(config: Json) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    return int(config.get("pad_token_id", 1)) + 1 if "roberta" in config["model_type"] else 0


def pooling_of(checkpoint: Checkpoint) -> PoolingType | None:
    """As sentence-transformers' files give it. None if there are none."""
    for module in checkpoint.modules():
        kind = str(module["type"]).rpartition(".")[2]
        if (kind, module["path"]) not in (("Transformer", ""), ("Pooling", "1_Pooling")) and kind != "Normalize":
            raise UnconvertibleError(f"the {kind} step in modules.json")
        if kind == "Pooling":
            checkpoint.settings(POOLING_CONFIG)  # it must be there
    if checkpoint.settings("config_sentence_transformers.json", optional=True).get("default_prompt_name"):
        raise UnconvertibleError("default_prompt_name in config_sentence_transformers.json")
    if not (settings := checkpoint.settings(POOLING_CONFIG, optional=True)):
        return None
    flagged = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if "pooling_mode_" in key and is_on]
    modes = settings.get("pooling_mode") or flagged
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise UnconvertibleError(f"the pooling {mode!r} in {POOLING_CONFIG}")
    return _POOLINGS[mode]


def add_settings(writer: GGUFWriter, config: Json, pooling: PoolingType) -> None:
    writer.add_context_length(config["max_position_embeddings"] - _unused_positions(config))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(pooling)
    writer.add_token_type_count(config.get("type_vocab_size", 2))


def _with_bias(name: str, rows: int, *columns: int) -> Shapes:
    return {f"{name}.weight": (rows, *columns), f"{name}.bias": (rows,)}


def _expected_shapes(config: Json) -> Shapes:
    if config["num_hidden_layers"] > MOST_LAYERS:
        raise UnconvertibleError(f"more than {MOST_LAYERS} layers")
    hidden, width = config["hidden_size"], config["intermediate_size"]
    rows = {"token_embd": config["vocab_size"], "position_embd": config["max_position_embeddings"]}
    if config["model_type"] != "distilbert":
        rows["token_types"] = config.get("type_vocab_size", 2)
    shapes: Shapes = {f"{name}.weight": (count, hidden) for name, count in rows.items()}
    shapes |= _with_bias("token_embd_norm", hidden)
    layer = _with_bias("ffn_up", width, hidden) | _with_bias("ffn_down", hidden, width)
    layer |= _with_bias("attn_output_norm", hidden) | _with_bias("layer_output_norm", hidden)
    for name in ("q", "k", "v", "output"):
        layer |= _with_bias(f"attn_{name}", hidden, hidden)
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    if is_reranker(config):
        shapes |= _with_bias("cls", hidden, hidden) | _with_bias("cls.output", 1, hidden)
    return shapes


def _renamed(stored_name: str) -> str:
    """As llama.cpp has it, or unchanged if it has no place there."""
    match = _STORED_NAME.fullmatch(stored_name)
    if not match or match["module"] not in _NAMES:
        return stored_name
    layer = f"blk.{match['layer']}." if match["layer"] else ""
    return f"{layer}{_NAMES[match['module']]}.{_KINDS.get(match['kind'], match['kind'])}"


def _from_row(name: str, stored: StoredTensor, first: int) -> OutputTensor:
    def slices() -> Iterator[Floats]:
        yield stored.read(first, stored.shape[0] - first)

    return OutputTensor(name, (stored.shape[0] - first, *stored.shape[1:]), slices, exact=True)


def output_tensors(stored: dict[str, StoredTensor], config: Json) -> list[OutputTensor]:
    tensors = {_renamed(name): tensor for name, tensor in stored.items() if not _UNUSED.fullmatch(name)}
    if not is_reranker(config):  # the pooler, which embedding models carry and never use
        tensors = {name: tensor for name, tensor in tensors.items() if name not in ("cls.weight", "cls.bias")}
    check_shapes(tensors, _expected_shapes(config))
    positions = _from_row("position_embd.weight", tensors.pop("position_embd.weight"), _unused_positions(config))
    others = [
        OutputTensor(name, tensor.shape, tensor.slices, exact=not name.startswith(("blk.", "token_embd.")))
        for name, tensor in tensors.items()
    ]
    return [positions, *others]
