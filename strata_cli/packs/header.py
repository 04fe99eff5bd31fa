"""A reader of GGUF headers that trusts nothing in them."""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.base.text import format_size

MAX_HEADER_BYTES = 256 * 2**20
MAX_ENTRIES = 65_536  # of metadata, and of tensors
MAX_STRING_BYTES = 64 * 2**20
MAX_ARRAY_ITEMS = 4_000_000  # strings in all arrays together, since each costs a step
_KEPT_ARRAY_ITEMS = 1024  # per-layer settings are kept; vocabularies are only counted

# ggml's type number: name, weights per block, bytes per block.
TYPES: Mapping[int, tuple[str, int, int]] = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1),
}  # fmt: skip

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class IncompleteHeaderError(Exception):
    """The bytes end before the header does."""


class MalformedHeaderError(Exception):
    """The bytes can't be a GGUF header."""


@dataclass(frozen=True)
class LongArray:
    length: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in ggml's order: columns first
    type: str
    offset: int  # from the start of the tensor data
    size: int


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: tuple[TensorInfo, ...]
    data_start: int

    @property
    def file_size(self) -> int:
        """The least that a whole file has."""
        return max((self.data_start + tensor.offset + tensor.size for tensor in self.tensors), default=0)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def number(self, key: str, default: int = 0) -> int:
        """A whole-number setting, where `{}` stands for the architecture. Of per-layer values, the largest."""
        value = self.metadata.get(key.replace("{}", self.architecture))
        if isinstance(value, tuple) and value:
            value = max(value)
        return value if isinstance(value, int) and value >= 0 else default


class _Parser:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self._strings_left = MAX_ARRAY_ITEMS
        self.position = 0

    def _advance(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise MalformedHeaderError(f"its header is past the limit of {format_size(MAX_HEADER_BYTES)}")
        if self.position > len(self._data):
            raise IncompleteHeaderError
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self._data, self._advance(struct.calcsize("<" + layout)))

    def string(self) -> str:
        (size,) = self.unpack("Q")
        if size > MAX_STRING_BYTES:
            raise MalformedHeaderError(f"it claims a string of {size:,} bytes")
        return self._data[self._advance(size) : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(*self.unpack("IQ"))
        return self.unpack(self._scalar(kind))[0]

    def _scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise MalformedHeaderError(f"it has a value of unknown type {kind}")
        return _SCALARS[kind]

    def _array(self, kind: int, length: int) -> tuple[Any, ...] | LongArray:
        if kind == _STRING:
            self._skip_strings(length)
        elif length <= _KEPT_ARRAY_ITEMS:
            return self.unpack(f"{length}{self._scalar(kind)}")
        else:
            self._advance(length * struct.calcsize("<" + self._scalar(kind)))
        return LongArray(length)

    def _skip_strings(self, count: int) -> None:
        self._strings_left -= count
        if self._strings_left < 0:
            raise MalformedHeaderError(f"its arrays hold more than {MAX_ARRAY_ITEMS:,} strings")
        data, position, read_size = self._data, self.position, struct.Struct("<Q").unpack_from
        last = min(len(data), MAX_HEADER_BYTES) - 8
        for _ in range(count):
            if position > last:
                position += 8
                break
            position += 8 + read_size(data, position)[0]
        self._advance(position - self.position)

    def tensor(self) -> TensorInfo:
        name = self.string()
        (dimensions,) = self.unpack("I")
        if not 1 <= dimensions <= 4:
            raise MalformedHeaderError(f"tensor {name[:80]} has {dimensions} dimensions")
        *shape, kind, offset = self.unpack(f"{dimensions}QIQ")
        if kind not in TYPES:
            raise MalformedHeaderError(f"tensor {name[:80]} has type {kind}, which this llama.cpp doesn't know")
        type_name, weights, size = TYPES[kind]
        if shape[0] % weights or math.prod(shape) >= 2**62:
            raise MalformedHeaderError(f"tensor {name[:80]} has an impossible shape")
        return TensorInfo(name, tuple(shape), type_name, offset, math.prod(shape) // weights * size)


def parse_header(data: bytes | mmap.mmap) -> Header:
    parser = _Parser(data)
    magic, version, tensor_count, entry_count = parser.unpack("4sIQQ")
    if magic != b"GGUF":
        raise MalformedHeaderError("it doesn't start with GGUF")
    if version not in (2, 3):
        raise MalformedHeaderError(f"it has GGUF version {version}, and only little-endian 2 and 3 can be read")
    if max(tensor_count, entry_count) > MAX_ENTRIES:
        raise MalformedHeaderError(f"it claims more than {MAX_ENTRIES:,} tensors or settings")
    metadata = {parser.string(): parser.value(*parser.unpack("I")) for _ in range(entry_count)}
    tensors = tuple(parser.tensor() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise MalformedHeaderError("its alignment is not a power of two")
    return Header(metadata, tensors, -(-parser.position // alignment) * alignment)


def _explain_other_file(path: Path, start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the model.\nRun `git lfs pull` there, or use `strata pack org/repo`."
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html")):
        return f"{path} is a saved web page, not the model.\nPass the page's address to `strata pack` instead."
    if path.suffix == ".safetensors":
        return f"{path} is not a GGUF file.\nTo convert it, pass the folder that holds it and its config.json."
    return f"{path} is not a GGUF file.\nPass a .gguf file, a safetensors folder, or a Hub repository (org/repo)."


def read_header(path: Path) -> Header:
    """Reads a file's header, and checks that the file is as long as the header says."""
    again = "Download or copy it again."
    try:
        if path.exists() and not path.is_file():
            raise StrataError(f"{path} is not a regular file. Pass a .gguf file.")
        with path.open("rb") as file:
            start = file.read(256)
            if not start.startswith(b"GGUF"):
                raise StrataError(_explain_other_file(path, start) if start else f"{path} is empty.\n{again}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                size, header = len(data), parse_header(data)
    except OSError as error:
        raise StrataError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except IncompleteHeaderError:
        raise StrataError(f"{path} is truncated: it ends inside its header.\n{again}") from None
    except MalformedHeaderError as error:
        raise StrataError(f"{path} is not a valid GGUF file: {error}.\n{again}") from None
    if size < header.file_size:
        raise StrataError(f"{path} is truncated: it has {size:,} bytes and needs {header.file_size:,}.\n{again}")
    return header
