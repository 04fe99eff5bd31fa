"""A folder of safetensors files and their JSON settings."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.packs.convert.files import ADAPTER_CONFIG

Json = dict[str, Any]
Floats = NDArray[np.float32]

_MAX_JSON_BYTES = 100 * 2**20
_SLICE_VALUES = 8 * 2**20
_STORED_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_COUNTING_TENSORS = (".position_ids", ".token_type_ids")  # lists of whole numbers, and no weights


class UnconvertibleError(StrataError):
    """A part of a checkpoint that the GGUF would lack, so that it would not answer as the checkpoint does."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Strata can't convert {what[:300]}.\n"
            "Use a published GGUF of this model, or make one with llama.cpp's convert_hf_to_gguf.py."
        )


def _parse(text: str | bytes, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{where} is not valid JSON ({error}).\nDownload it again.") from None


def parse_settings(text: str | bytes, where: object) -> Json:
    settings = _parse(text, where)
    if not isinstance(settings, dict):
        raise StrataError(f"{where} should hold a JSON object.\nDownload it again.")
    return settings


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]

    @property
    def item_bytes(self) -> int:
        return np.dtype(_STORED_TYPES[self.type]).itemsize

    def read(self, first: int, count: int) -> Floats:
        """Reads entries of the first dimension. They are read and not mapped, so that memory use stays low."""
        values = math.prod(self.shape[1:])
        offset = self.offset + first * values * self.item_bytes
        raw = np.fromfile(self.path, _STORED_TYPES[self.type], count * values, offset=offset)
        floats = (raw.astype(np.uint32) << 16).view(np.float32) if self.type == "BF16" else raw.astype(np.float32)
        return floats.reshape(count, *self.shape[1:])

    def slices(self, multiple: int = 1) -> Iterator[Floats]:
        step = max(1, _SLICE_VALUES // math.prod(self.shape[1:]) // multiple) * multiple
        for first in range(0, self.shape[0], step):
            yield self.read(first, min(step, self.shape[0] - first))


@dataclass(frozen=True)
class OutputTensor:
    name: str
    shape: tuple[int, ...]
    slices: Callable[[], Iterator[Floats]]
    exact: bool = False  # keep it in F32 although it is a matrix


def _read_tensor_list(path: Path) -> dict[str, StoredTensor]:
    damaged = StrataError(f"{path} is truncated, or is not a safetensors file.\nDownload it again.")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise StrataError(f"{path} is a Git LFS pointer, not the weights.\nRun `git lfs pull` in its folder.")
        if not 0 < length <= min(_MAX_JSON_BYTES, size - 8):
            raise damaged
        entries = parse_settings(file.read(length), path)
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if name.endswith(_COUNTING_TENSORS):
            continue
        if entry["dtype"] not in _STORED_TYPES:
            raise StrataError(
                f"{path} stores {name} as {entry['dtype']}, and only F32, F16 and BF16 can be converted.\n"
                "Use the model's unquantized repository, or a GGUF of it."
            )
        begin, end = entry["data_offsets"]
        tensor = StoredTensor(path, 8 + length + begin, entry["dtype"], tuple(entry["shape"]))
        if not 0 <= begin < end <= size - 8 - length or end - begin != math.prod(tensor.shape) * tensor.item_bytes:
            raise damaged
        tensors[name] = tensor
    return tensors


class Checkpoint:
    def __init__(self, folder: Path, fetched: Mapping[str, Json] | None = None) -> None:
        """`fetched` has settings that were read from the Hub and are not in the folder, by their file's path."""
        if (folder / ADAPTER_CONFIG).exists():
            raise StrataError(
                f"{folder} holds a LoRA adapter ({ADAPTER_CONFIG}), not a model.\n"
                "Merge it into its base model, as PEFT's merge_and_unload does. Or convert it with llama.cpp's "
                "convert_lora_to_gguf.py, and pass that file as --lora."
            )
        if not (folder / "config.json").exists():
            raise StrataError(f"{folder} has no .gguf file and no config.json.\nPass the folder that holds the model.")
        self.folder, self._fetched = folder, fetched or {}
        self.config = self.settings("config.json")

    def settings(self, name: str, *, optional: bool = False) -> Json:
        if name in self._fetched:
            return self._fetched[name]
        path = self.folder / name
        if optional and not path.exists():
            return {}
        return parse_settings(read_text(path, _MAX_JSON_BYTES), path)

    def modules(self) -> list[Json]:
        """The steps of a sentence-transformers model."""
        path = self.folder / "modules.json"
        return list(_parse(read_text(path, _MAX_JSON_BYTES), path)) if path.exists() else []

    def tensors(self) -> dict[str, StoredTensor]:
        index = self.settings("model.safetensors.index.json", optional=True)
        names = sorted({Path(name).name for name in index["weight_map"].values()}) if index else ["model.safetensors"]
        if "model.safetensors" not in names and (self.folder / "model.safetensors").exists():
            raise StrataError(
                f"{self.folder} holds two sets of weights: model.safetensors, and the shards that its index names.\n"
                "Move the older set away."
            )
        tensors: dict[str, StoredTensor] = {}
        for name in names:
            if not (self.folder / name).is_file():
                raise StrataError(f"{self.folder} lacks {name}.\nDownload it into that folder.")
            shard = _read_tensor_list(self.folder / name)
            if repeated := shard.keys() & tensors.keys():
                raise StrataError(f"{self.folder / name} repeats {min(repeated)}.\nSave or download the model again.")
            tensors |= shard
        return tensors
