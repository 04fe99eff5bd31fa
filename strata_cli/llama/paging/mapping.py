"""The pages of a model's files that are mapped into this process. Only Linux says where they are."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strata_cli.llama.kernels import Kernels
from strata_cli.llama.paging.huge_pages import MADV_POPULATE_READ, cache_in_huge_pages
from strata_cli.packs.header import TensorInfo
from strata_cli.planning.plan import DISK, ExpertEngine, Part, Plan
from strata_cli.planning.shape import EXPERT_TENSOR, TABLE_TENSOR
from strata_cli.planning.spec import ModelSpec

Ranges = list[tuple[int, int]]  # starts and lengths
Choice = Callable[[TensorInfo], bool]

_READ_AHEAD_BYTES = 128 * 1024  # Linux cuts a longer request down to the drive's window, which is at least this


def is_tiered(spec: ModelSpec, tensor: TensorInfo) -> bool:
    """Whether it holds experts that the disk tier may have. Those of a draft head stay in RAM."""
    match = re.fullmatch(EXPERT_TENSOR, tensor.name)
    return match is not None and int(match[1]) < len(spec.shape.layers)


def _file_ranges(spec: ModelSpec, chosen: Choice) -> dict[str, Ranges]:
    return {
        str(path.resolve()): [(header.data_start + t.offset, t.size) for t in header.tensors if chosen(t)]
        for path, header in zip(spec.shards.paths, spec.shards.headers, strict=True)
    }


def mapped_ranges(spec: ModelSpec, chosen: Choice) -> Ranges:
    """Where the chosen tensors are in memory, from the start of a page."""
    if sys.platform != "linux":
        return []
    in_files, ranges = _file_ranges(spec, chosen), []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, _, offset, _, _, *name = line.split(maxsplit=5)
        low, high = (int(address, 16) for address in addresses.split("-"))
        for start, size in in_files.get("".join(name), ()):
            address = low + start - int(offset, 16)
            first = max(low, address // mmap.PAGESIZE * mmap.PAGESIZE)
            if (last := min(high, address + size)) > first:
                ranges.append((first, last - first))
    return ranges


def _advise(ranges: Ranges, advice: int) -> None:
    madvise = ctypes.CDLL(None).madvise
    for address, length in ranges:
        madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def drop_pages(ranges: Ranges) -> None:
    """Takes mapped pages out of this process's memory. They are read from the file again if they are needed."""
    if ranges:
        _advise(ranges, mmap.MADV_DONTNEED)


def _start_reading(spec: ModelSpec, chosen: Choice) -> None:
    for path, ranges in _file_ranges(spec, chosen).items():
        with Path(path).open("rb") as file:
            for start, size in ranges:
                for offset in range(start, start + size, _READ_AHEAD_BYTES):
                    length = min(_READ_AHEAD_BYTES, start + size - offset)
                    os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)


@contextmanager
def reading_weights(spec: ModelSpec, plan: Plan, kernels: Kernels | None) -> Iterator[None]:
    """Wrap a model's loading in this. Its weights are read into huge pages, except those the plan leaves on disk."""
    if not kernels or sys.platform != "linux":
        yield
        return
    has_disk_tier = plan.size(Part.EXPERTS, DISK) > 0

    def is_lazy(tensor: TensorInfo) -> bool:
        return tensor.name == TABLE_TENSOR and plan.size(Part.TABLE, DISK) > 0

    def is_read(tensor: TensorInfo) -> bool:
        return not (is_lazy(tensor) or (has_disk_tier and is_tiered(spec, tensor)))

    def stays_mapped(tensor: TensorInfo) -> bool:
        is_engines = plan.expert_engine is ExpertEngine.STRATA and is_tiered(spec, tensor)
        return is_read(tensor) and (is_engines or not plan.gpu_layers)

    for path, ranges in _file_ranges(spec, stays_mapped).items():
        cache_in_huge_pages(Path(path), ranges)
    if not has_disk_tier:
        yield
        return
    _start_reading(spec, is_read)
    kernels.map_on_demand(True)
    try:
        yield
    finally:
        kernels.map_on_demand(False)
    # An earlier run may have cached the file in huge pages, and each would map the experts beside a dense tensor.
    left_on_disk = mapped_ranges(spec, lambda tensor: not is_read(tensor))
    _advise(left_on_disk, mmap.MADV_NOHUGEPAGE)
    drop_pages(left_on_disk)
    if not plan.gpu_layers:  # or the first reply would wait for these pages
        _advise(mapped_ranges(spec, is_read), MADV_POPULATE_READ)
    # llama.cpp has turned the system's reading ahead off, which an upload of experts to a GPU needs.
    _advise(mapped_ranges(spec, lambda tensor: not is_lazy(tensor)), mmap.MADV_NORMAL)
