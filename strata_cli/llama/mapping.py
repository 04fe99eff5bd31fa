"""The pages of a model's files that are mapped into this process."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

from strata_cli.planning.shape import EXPERT_TENSOR
from strata_cli.planning.spec import ModelSpec


def mapped_ranges(spec: ModelSpec, *, experts_only: bool) -> list[tuple[int, int]]:
    """The addresses and lengths at which the model's files are mapped. Only Linux says."""
    if sys.platform != "linux":
        return []
    spans: dict[str, list[tuple[int, int]]] = {}
    for path, header in zip(spec.shards.paths, spec.shards.headers, strict=True):
        tensors = (t for t in header.tensors if not experts_only or re.fullmatch(EXPERT_TENSOR, t.name))
        spans[str(path.resolve())] = [
            (header.data_start + t.offset, header.data_start + t.offset + t.size) for t in tensors
        ]
    ranges = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, _, offset, _, _, *name = line.split(maxsplit=5)
        low, high = (int(address, 16) for address in addresses.split("-"))
        for start, end in spans.get("".join(name), ()):
            first = max(low, (low + start - int(offset, 16)) // mmap.PAGESIZE * mmap.PAGESIZE)
            if (last := min(high, low + end - int(offset, 16))) > first:
                ranges.append((first, last - first))
    return ranges


def drop_pages(ranges: list[tuple[int, int]]) -> None:
    """They are read from the file again if they are ever needed."""
    for address, length in ranges:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
