"""Strata's own ggml backend, built from kernels/."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import strata_cli.llama
from strata_cli.llama.library import Library, take_error
from strata_cli.packs.header import TYPES, TensorInfo

_COUNTERS = ("gpu_routes", "disk_routes", "disk_misses", "foreseen_misses", "disk_bytes", "gpu_swaps", "gpu_bytes")


class KernelsUnavailableError(Exception):
    """Why the backend can't be used."""


def find_library() -> Path:
    # An editable install has two folders here: the source, and what was built.
    for folder in strata_cli.llama.__path__:
        for name in ("strata_kernels.so", "strata_kernels.dll"):
            if (path := Path(folder, name)).exists():
                return path
    raise KernelsUnavailableError("they were not built")


class Kernels:
    """Loading them is for good: ggml's registry is one per process."""

    def __init__(self, library: Library) -> None:
        path = find_library()
        try:
            self.handle = ctypes.CDLL(str(path))
            self.handle.strata_problem.restype = self.handle.strata_kernels.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            raise KernelsUnavailableError(str(error)) from None
        if problem := self.handle.strata_problem():
            raise KernelsUnavailableError(problem.decode())
        if not library.call("ggml_backend_load", ctypes.c_void_p, os.fsencode(path)):
            raise KernelsUnavailableError(take_error())
        self.description: str = self.handle.strata_kernels().decode()
        self.best_candidates = self.handle.strata_best_candidates
        self.best_candidates.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_int)

    def share_thread_pool(self, pool: ctypes.c_void_p) -> None:
        self.handle.strata_set_thread_pool(pool)

    def take_attention(self) -> None:
        """Call it once every context has been made."""
        self.handle.strata_take_attention(1)

    def routing_counts(self, layers: int, experts: int) -> NDArray[np.uint64]:
        counts = np.zeros((layers, experts), np.uint64)
        self.handle.strata_routing_counts(ctypes.c_void_p(counts.ctypes.data), layers, experts)
        return counts

    def counters(self) -> dict[str, int]:
        values = (ctypes.c_uint64 * len(_COUNTERS))()
        self.handle.strata_counters(values)
        return dict(zip(_COUNTERS, values, strict=True))

    def describe_experts(self, layer: int, role: int, path: Path, start: int, tensor: TensorInfo, rows: int) -> None:
        columns, _, experts = tensor.shape
        kind = next(number for number, (name, *_) in TYPES.items() if name == tensor.type)
        place = (os.fsencode(path), ctypes.c_uint64(start), ctypes.c_uint64(tensor.size // experts))
        self.handle.strata_describe_experts(layer, role, *place, kind, rows, columns, experts)

    def assign_layer(self, layer: int, device: int, budget: int, profile: Sequence[float]) -> None:
        counts = (ctypes.c_float * len(profile))(*profile)
        self.handle.strata_assign_layer(layer, device, ctypes.c_uint64(budget), counts)

    def warm_layer(self, layer: int, profile: Sequence[float]) -> None:
        self.handle.strata_warm_layer(layer, (ctypes.c_float * len(profile))(*profile))

    def _problem(self, function: str, *arguments: object) -> str:
        call = getattr(self.handle, function)
        call.restype = ctypes.c_char_p
        return str(call(*arguments).decode(errors="replace"))

    def open_disk_tier(self, budget: int) -> str:
        """Returns why it failed, or nothing; as do the next three."""
        return self._problem("strata_open_disk_tier", ctypes.c_uint64(budget))

    def open_gpu_tier(self, swaps: int) -> str:
        return self._problem("strata_open_gpu_tier", swaps)

    def take_disk_error(self) -> str:
        return self._problem("strata_take_disk_error")

    def gpu_error(self) -> str:
        return self._problem("strata_gpu_error")

    def close_tiers(self) -> None:
        self.handle.strata_close_tiers()
