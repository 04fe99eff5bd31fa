"""Strata's expert engine for GPUs, which is in kernels/gpu."""

import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from strata_cli.llama.context import Context
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import llama
from strata_cli.packs.header import TensorInfo, read_header
from strata_cli.planning.plan import DISK, RAM, SHORT_BATCH, Part, Plan
from strata_cli.planning.shape import EXPERT_TENSOR
from strata_cli.planning.spec import ModelSpec

_COUNTERS = (
    "routes",
    "hits",
    "fetches",
    "swaps",
    "failed_swaps",
    "bytes",
    "staged_blocks",
    "refills",
    "unpinned_bytes",
)

_Stack = tuple[TensorInfo, Path, int]  # and where it starts in that file


@dataclass(frozen=True)
class Tuning:
    pcie_frac: float
    swaps: int
    threads: int
    short_batch: int = SHORT_BATCH
    force_odd_to_cpu: bool = False  # the CPU computes the odd experts even if they are cached


class GpuEngine:
    """Load the weights into its buffer types, then `open` it, and then make the contexts."""

    def __init__(self, spec: ModelSpec, plan: Plan, kernels: Kernels, devices: Sequence[ctypes.c_void_p]) -> None:
        self._spec, self._plan, self._native = spec, plan, kernels.handle
        self._check_code = kernels.check
        self._devices = dict(zip(plan.gpus, devices, strict=True))
        self._native.strata_gpu_buffer_type.restype = ctypes.c_void_p
        self._context: Context | None = None
        self._unpinned_before = self.counters()["gpu_unpinned_bytes"]
        self.tune(Tuning(plan.pcie_frac, spec.options.adapt_swaps, plan.threads))
        # With this variable, ggml spreads a graph over several streams, and expects to be given the graph whole.
        os.environ.pop("GGML_CUDA_GRAPH_OPT", None)

    def buffer_type(self, layer: int) -> int | None:
        """For a layer's experts. None if the layer is not on a GPU."""
        if (place := self._plan.place_of(layer)) == RAM:
            return None
        return int(self._native.strata_gpu_buffer_type(self._devices[place], layer in self._plan.pinned_layers))

    def unpinned_bytes(self) -> int:
        """Bytes of experts that the plan pins, and that the system refused to."""
        return self.counters()["gpu_unpinned_bytes"] - self._unpinned_before

    def _stacks_by_layer(self) -> dict[int, list[_Stack]]:
        spec, own_layers = self._spec, len(self._spec.shape.layers)
        with_head = self._plan.head_experts_on_host and self._plan.draft_tokens
        head = range(own_layers, own_layers + len(spec.shape.draft_layers) if with_head else 0)
        layers = range(own_layers) if spec.draft else [*range(own_layers), *head]
        files = [(path, header, layers) for path, header in zip(spec.shards.paths, spec.shards.headers, strict=True)]
        if spec.draft:
            files.append((spec.draft, read_header(spec.draft), head))
        stacks: dict[int, list[_Stack]] = defaultdict(list)
        for path, header, wanted in files:
            for tensor in header.tensors:
                if (match := re.fullmatch(EXPERT_TENSOR, tensor.name)) and int(match[1]) in wanted:
                    stacks[int(match[1])].append((tensor, path, header.data_start + tensor.offset))
        return dict(sorted(stacks.items()))

    def _add_layer(self, layer: int, stacks: list[_Stack], profile: list[list[int]]) -> None:
        device, experts = self._devices[self._plan.place_of(layer)], stacks[0][0].shape[2]
        is_counted = layer < len(profile)  # the head's routes are not the model's
        counts = (ctypes.c_float * experts)(*(profile[layer][:experts] if is_counted else ()))
        used = self._spec.shape.experts_used
        self._native.strata_gpu_add_layer(device, layer if is_counted else -1, used, counts, experts)
        for tensor, path, start in stacks:
            sizes = ctypes.c_uint64(start), ctypes.c_uint64(tensor.size // experts)
            self._check_code(self._native.strata_gpu_add_stack(device, tensor.name.encode(), os.fsencode(path), *sizes))

    def open(self, profile: list[list[int]]) -> None:
        layers = {
            layer: stacks for layer, stacks in self._stacks_by_layer().items() if self._plan.place_of(layer) != RAM
        }
        for layer, stacks in layers.items():
            self._add_layer(layer, stacks, profile)
        for place in set(map(self._plan.place_of, layers)):
            shared = self._plan.cache_in_compute.get(place, 0)
            own = self._plan.size(Part.EXPERT_CACHE, place) - shared
            sizes = ctypes.c_uint64(own), ctypes.c_uint64(shared)
            self._check_code(self._native.strata_gpu_open(self._devices[place], *sizes))

    def close(self) -> None:
        self._native.strata_gpu_close()

    def tune(self, tuning: Tuning) -> None:
        self.tuning, on_disk = tuning, self._plan.size(Part.EXPERTS, DISK) > 0
        share = ctypes.c_float(tuning.pcie_frac)
        self._native.strata_gpu_set(
            share, tuning.swaps, tuning.threads, tuning.short_batch, tuning.force_odd_to_cpu, on_disk
        )

    def set_pcie_frac(self, share: float) -> None:
        self.tune(replace(self.tuning, pcie_frac=share))

    def first_held(self, profile: list[list[int]]) -> Callable[[int, int], bool]:
        """A test of (layer, expert): whether the cache will start with it. Each layer's share is approximate."""
        layers, held = self._spec.shape.layers, set[tuple[int, int]]()
        for layer, counts in enumerate(profile):
            place = self._plan.place_of(layer)
            total = sum(other.expert_bytes for index, other in enumerate(layers) if self._plan.place_of(index) == place)
            count = len(counts) * self._plan.size(Part.EXPERT_CACHE, place) // max(total, 1)
            held.update((layer, int(expert)) for expert in np.argsort(-np.array(counts, float), kind="stable")[:count])
        return lambda layer, expert: (layer, expert) in held

    def follow(self, context: Context) -> None:
        """Keeps the CPU threads for cache misses equal to the context's, which has fewer on a busy machine."""
        self._context = context

    def check(self) -> None:
        """Call it after each step. Raises KernelsError if that step failed, and updates the count of threads."""
        if self._context and (threads := llama.llama_n_threads(self._context.handle)) != self.tuning.threads:
            self.tune(replace(self.tuning, threads=threads))
        self._check_code(self._native.strata_gpu_take_failure())

    def counters(self) -> dict[str, int]:
        values = (ctypes.c_uint64 * len(_COUNTERS))()
        self._native.strata_gpu_counters(values)
        return {f"gpu_{name}": value for name, value in zip(_COUNTERS, values, strict=True)}
