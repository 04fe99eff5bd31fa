"""Writes a safetensors folder as F16 GGUF files."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFWriter, LlamaFileType, PoolingType

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.convert import bert, language_model, vision
from strata_cli.packs.convert.bert_tokenizer import add_bert_tokenizer
from strata_cli.packs.convert.checkpoint import Checkpoint, Json, OutputTensor
from strata_cli.packs.convert.completeness import check_config, check_tensors
from strata_cli.packs.convert.files import POOLING_CONFIG
from strata_cli.packs.convert.tokenizer import add_tokenizer
from strata_cli.packs.generation_config import read_generation_config, token_ids

_ALIGNMENT = 32


class OutputPaths(NamedTuple):
    model: Path
    projector: Path


def is_encoder(config: Json) -> bool:
    return config.get("model_type") in bert.MODEL_TYPES


def language_config(config: Json, source: object) -> Json:
    """The language model's settings, if it is of a family that can be converted."""
    if is_encoder(config):
        return bert.bert_config(config)
    inner = config.get("text_config") if config.get("model_type") in ("idefics3", "smolvlm") else config
    if not isinstance(inner, dict) or inner.get("model_type") not in ("llama", "granitemoe"):
        raise StrataError(
            f"{source} is a {config.get('model_type', 'nameless')} model, and Strata converts only Llama, "
            "GraniteMoE, SmolVLM, BERT, DistilBERT, RoBERTa and XLM-RoBERTa.\n"
            "It runs GGUF files of most others: search huggingface.co for the model's name and GGUF, "
            "or make one with llama.cpp's convert_hf_to_gguf.py."
        )
    check_config(config, inner)
    return inner


def _write(writer: GGUFWriter, tensors: Iterable[OutputTensor], path: Path, reporter: Reporter) -> None:
    typed = [(t, np.dtype("<f4" if t.exact or len(t.shape) == 1 else "<f2")) for t in tensors]
    sizes = [math.prod(tensor.shape) * kind.itemsize for tensor, kind in typed]
    writer.add_file_type(LlamaFileType.MOSTLY_F16)
    for (tensor, kind), size in zip(typed, sizes, strict=True):
        writer.add_tensor_info(tensor.name, tensor.shape, kind, size)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library wants each tensor whole, which for a large vocabulary is gigabytes. So the data is appended here.
    with path.open("ab") as file, reporter.task("Converting", sum(sizes), in_bytes=True) as update:
        start = file.tell()
        for tensor, kind in typed:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for values in tensor.slices():
                if not np.isfinite(values).all():
                    raise ValueError(f"the weights of {tensor.name} include NaN or infinity")
                with np.errstate(over="raise"):
                    file.write(np.ascontiguousarray(values, kind).data)
                update(file.tell() - start)
        file.write(bytes(-file.tell() % _ALIGNMENT))


def _add_sampling(writer: GGUFWriter, sampling: Mapping[str, float]) -> None:
    adders: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repeat_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, value in sampling.items():
        adders[name](value)


def _convert_bert(checkpoint: Checkpoint, config: Json, name: str, path: Path, reporter: Reporter) -> None:
    pooling = PoolingType.RANK if bert.is_reranker(config) else bert.pooling_of(checkpoint)
    tensors = bert.output_tensors(checkpoint.tensors(), config)
    writer = GGUFWriter(None, "bert")
    writer.add_name(name)
    bert.add_settings(writer, config, pooling or PoolingType.MEAN)
    add_bert_tokenizer(writer, checkpoint, config["vocab_size"])
    if pooling is None:
        reporter.notice(f"{name} names no pooling ({POOLING_CONFIG}), so a text's vector is the mean of its tokens'.")
    if pooling is PoolingType.RANK and config.get("type_vocab_size", 2) > 1:
        reporter.notice(
            f"{name} tells a query from a document by segment types, which llama.cpp leaves out. So its scores are not "
            "its maker's, and it may rank wrongly. Rerankers that are built on XLM-RoBERTa or Qwen3 need none."
        )
    _write(writer, tensors, path, reporter)


def _convert_language_model(
    checkpoint: Checkpoint, config: Json, name: str, paths: OutputPaths, reporter: Reporter
) -> tuple[int, ...]:
    recommended = read_generation_config(checkpoint.folder, reporter)
    end_tokens = recommended.end_tokens or token_ids(checkpoint.config.get("eos_token_id"))
    stored = checkpoint.tensors()
    has_vision = config is not checkpoint.config
    seeing = {key: stored.pop(key) for key in list(stored) if has_vision and vision.is_vision_tensor(key)}
    check_tensors(stored, config)
    writer = GGUFWriter(None, config["model_type"])
    writer.add_name(name)
    _add_sampling(writer, recommended.sampling)
    language_model.add_settings(writer, config)
    add_tokenizer(writer, checkpoint, config["vocab_size"], end_tokens)
    if has_vision:
        projector = GGUFWriter(None, "clip")
        vision.add_settings(projector, checkpoint)
        _write(projector, vision.output_tensors(seeing), paths.projector, reporter)
    _write(writer, language_model.output_tensors(stored, config), paths.model, reporter)
    return end_tokens


def convert(checkpoint: Checkpoint, name: str, paths: OutputPaths, reporter: Reporter) -> tuple[int, ...]:
    """Writes the model, and its projector if it has vision. Returns its end tokens, of which a GGUF holds three."""
    folder, advice = checkpoint.folder, "Download it again, or use a GGUF of it."
    config = language_config(checkpoint.config, folder)
    try:
        if not is_encoder(config):
            return _convert_language_model(checkpoint, config, name, paths, reporter)
        _convert_bert(checkpoint, config, name, paths.model, reporter)
    except KeyError as error:
        raise StrataError(f"The model in {folder} lacks the setting {error}.\n{advice}") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, struct.error) as error:
        raise StrataError(f"The model in {folder} can't be converted: {error}.\n{advice}") from None
    return ()
