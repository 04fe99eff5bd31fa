"""A LoRA adapter, checked against its model by their headers."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import Header, read_header
from strata_cli.packs.shards import ShardSet
from strata_cli.planning.shape import EXPERT_TENSOR

_HALVES = (".lora_a", ".lora_b")


@dataclass(frozen=True)
class Lora:
    path: Path
    scale: float
    size: int
    changes_experts: bool


def _split_scale(given: Path) -> tuple[Path, float]:
    """From FILE or FILE:SCALE. A file whose own name has a colon is taken as it is."""
    name, colon, scale = given.name.rpartition(":")
    if not (colon and name) or given.exists():
        return given, 1.0
    try:
        if math.isfinite(number := float(scale)):
            return given.with_name(name), number
    except ValueError:
        pass
    raise StrataError(f"The scale of --lora can't be {scale!r}.\nWrite FILE or FILE:SCALE, such as adapter.gguf:0.5.")


def _check_fits(path: Path, header: Header, model: ShardSet) -> None:
    advice = "Pass an adapter that was trained on this model."
    if header.architecture != model.header.architecture:
        raise StrataError(f"{path} is for a {header.architecture} model, not {model.header.architecture}.\n{advice}")
    names = {tensor.name for tensor in model.tensors}
    for tensor in header.tensors:
        if tensor.name.endswith(_HALVES) and (changed := tensor.name.rpartition(".")[0]) not in names:
            raise StrataError(f"{path} changes {changed}, which the model doesn't have.\n{advice}")


def read_lora(given: Path, model: ShardSet) -> Lora:
    path, scale = _split_scale(given)
    if path.is_dir() or path.suffix == ".safetensors":
        raise StrataError(f"{path} is not a GGUF file.\nConvert the adapter with llama.cpp's convert_lora_to_gguf.py.")
    header = read_header(path)
    if header.metadata.get("adapter.type") != "lora":
        raise StrataError(f"{path} is not a LoRA adapter.\nPass the adapter's GGUF file as --lora.")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise StrataError(f"{path} is an activated LoRA, which Strata can't apply.\nPass a plain one.")
    _check_fits(path, header, model)
    changes_experts = any(re.match(EXPERT_TENSOR, tensor.name) for tensor in header.tensors)
    return Lora(path, scale, header.file_size, changes_experts)
