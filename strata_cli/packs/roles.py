"""What a GGUF file is for, by its header. Many of them hold no model, or one that can't write text."""

from collections.abc import Sequence
from typing import Literal

from strata_cli.packs.header import Header

PackRole = Literal["chat", "embedding", "reranking"]

_ENCODERS = ("gemma-embedding", "gemma-embedding2", "llama-embed", "t5encoder")  # and every kind of BERT
_DIFFUSION = ("dream", "llada", "llada-moe", "rnd1")
_EMBEDDING_POOLING = (1, 2, 3)  # llama.cpp's mean, first token and last token
_RANK_POOLING = 4

_PASS_THE_MODEL = "Pass the model that it was made for."
_BY_TYPE = {
    "adapter": "a LoRA adapter, not a model.\nPass the model that it was made for, and this file as --lora.",
    "imatrix": f"an importance matrix (imatrix), not a model.\n{_PASS_THE_MODEL}",
}
_BY_ARCHITECTURE = {
    "clip": "a vision projector, not a model.\nPass the model, and this file as --mmproj.",
    "controlvector": f"a control vector, not a model.\n{_PASS_THE_MODEL}",
    "wavtokenizer-dec": "an audio decoder, which can't generate text.\nPass a chat model.",
    "t5": "an encoder-decoder model, which Strata can't run.\nPass a chat model.",
}


def why_unusable(header: Header) -> str | None:
    """What the file is and what to do, to follow "FILE is". None for a model that can be packed."""
    if "adapter.type" in header.metadata:
        return _BY_TYPE["adapter"]
    return _BY_TYPE.get(str(header.metadata.get("general.type"))) or _BY_ARCHITECTURE.get(header.architecture)


def is_diffusion(header: Header) -> bool:
    """Such a model fills in masked tokens, and keeps no memory from one batch to the next."""
    return header.architecture in _DIFFUSION


def role_of(headers: Sequence[Header]) -> PackRole:
    header = headers[0]
    pooling = header.number("{}.pooling_type")
    # A converted reranker may have its classifier and no pooling type.
    classifiers = ("cls.output.weight",) if pooling in _EMBEDDING_POOLING else ("cls.output.weight", "cls.weight")
    if pooling == _RANK_POOLING or any(t.name in classifiers for each in headers for t in each.tensors):
        return "reranking"
    is_encoder = "bert" in header.architecture or header.architecture in _ENCODERS
    is_causal = header.metadata.get(f"{header.architecture}.attention.causal", True) or is_diffusion(header)
    if is_encoder or pooling in _EMBEDDING_POOLING or not is_causal:
        return "embedding"
    return "chat"
