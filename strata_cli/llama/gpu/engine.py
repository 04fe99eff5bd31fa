"""Strata's expert engine for GPUs, which is in kernels/gpu."""

import ctypes
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from strata_cli.llama.context import Context
from strata_cli.llama.gpu.speeds import Speeds, speeds_for
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import Library, llama
from strata_cli.packs.header import TensorInfo, read_header
from strata_cli.planning.engine_buffers import engine_buffers
from strata_cli.planning.plan import MOST_OUTPUTS, RAM, Part, Plan
from strata_cli.planning.shape import EXPERT_TENSOR
from strata_cli.planning.spec import ModelSpec

_COUNTERS = (
    "routes",
    "hits",
    "fetches",
    "guesses",
    "swaps",
    "failed_swaps",
    "bytes",
    "staged_blocks",
    "undivided_blocks",
    "refills",
    "recordings",
    "replays",
    "holds",
    "unpinned_bytes",
)

_CLOSED = -1  # the route log's page outside the self-check

_NativeSpeeds = ctypes.c_double * len(fields(Speeds))
_Stack = tuple[TensorInfo, Path, int]  # and where it starts in that file


@dataclass(frozen=True)
class Tuning:
    speeds: Speeds
    threads: int
    force_odd_to_cpu: bool = False  # the CPU computes the odd experts even if they are cached
    force_whole_layers: bool = False  # a staged batch uploads every absent expert ahead, as a very long one does


class GpuEngine:
    """In this order: `reserve`, load the weights into its buffer types, `open`, and make the contexts."""

    def __init__(self, spec: ModelSpec, plan: Plan, kernels: Kernels, devices: Sequence[ctypes.c_void_p]) -> None:
        self._spec, self._plan, self._native = spec, plan, kernels.handle
        self._check_code = kernels.check
        self._devices = dict(zip(plan.gpus, devices, strict=True))
        self._native.strata_gpu_buffer_type.restype = ctypes.c_void_p
        self._context: Context | None = None
        self._unpinned_before = self.counters()["gpu_unpinned_bytes"]
        self._unpinned_in_tier = 0
        self._buffers = engine_buffers(spec.shape, plan.prefill)
        self._layers = {layer: each for layer, each in self._stacks_by_layer().items() if plan.place_of(layer) != RAM}
        self._places = set(map(plan.place_of, self._layers))
        self._tune(Tuning(speeds_for(plan.pcie_frac, spec.shape), plan.threads))

    def reserve(self) -> None:
        """Pins the engine's own buffers, at their full size, until `release`. Raises PinningRefusedError."""
        experts = max(stacks[0][0].shape[2] for stacks in self._layers.values())
        sizes = [ctypes.c_uint64(size) for size in astuple(self._buffers)]
        for place in self._places:
            self._check_code(self._native.strata_gpu_reserve(self._devices[place], experts, *sizes))

    def release(self) -> None:
        self._native.strata_gpu_release()

    @contextmanager
    def leaving_room_to_pin(self) -> Iterator[None]:
        """Pin experts inside this block. It holds what llama.cpp will want to pin for a context's inputs and logits."""
        if not (self._plan.pinned_layers or self._plan.pinned_tier):
            yield
            return
        call, device = Library().call, self._devices[min(self._places)]
        logits = MOST_OUTPUTS * self._spec.shape.vocabulary * 4
        inputs = max(self._plan.size(Part.COMPUTE, RAM) - len(self._places) * self._buffers.size, 0)
        size = ctypes.c_size_t(inputs + self._plan.size(Part.KV, RAM) + logits)
        pinned_type = ctypes.c_void_p(call("ggml_backend_dev_host_buffer_type", ctypes.c_void_p, device))
        buffer = ctypes.c_void_p(call("ggml_backend_buft_alloc_buffer", ctypes.c_void_p, pinned_type, size))
        try:
            yield
        finally:
            call("ggml_backend_buffer_free", None, buffer)

    def buffer_type(self, layer: int) -> int | None:
        """For a layer's experts. None if the layer is not on a GPU."""
        if (place := self._plan.place_of(layer)) == RAM:
            return None
        return int(self._native.strata_gpu_buffer_type(self._devices[place], layer in self._plan.pinned_layers))

    def unpinned_bytes(self) -> int:
        """Bytes of experts that the plan pins, and that the system refused to."""
        return self.counters()["gpu_unpinned_bytes"] - self._unpinned_before + self._unpinned_in_tier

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
        for layer, stacks in self._layers.items():
            self._add_layer(layer, stacks, profile)
        for place in self._places:
            shared = self._plan.cache_in_compute.get(place, 0)
            own = self._plan.size(Part.EXPERT_CACHE, place) - shared
            sizes = ctypes.c_uint64(own), ctypes.c_uint64(shared)
            self._check_code(self._native.strata_gpu_open(self._devices[place], *sizes))
        if self._plan.pinned_tier:
            size = ctypes.c_uint64(self._plan.pinned_tier)
            with self.leaving_room_to_pin():
                self._check_code(self._native.strata_gpu_pin_tier(ctypes.byref(size)))
            self._unpinned_in_tier = size.value

    def close(self) -> None:
        """It may be opened again."""
        self._context = None
        self._native.strata_gpu_close()

    def _tune(self, tuning: Tuning) -> None:
        self._tuning, speeds = tuning, _NativeSpeeds(*astuple(tuning.speeds))
        self._native.strata_gpu_set(
            speeds, self._spec.options.adapt_swaps, tuning.threads, tuning.force_odd_to_cpu, tuning.force_whole_layers
        )

    def set_speeds(self, speeds: Speeds) -> None:
        self._tune(replace(self._tuning, speeds=speeds))

    @contextmanager
    def forcing(self, pcie_frac: float, *, whole_layers: bool = False) -> Iterator[None]:
        """Inside this block the CPU has experts to compute, however many are cached."""
        usual = self._tuning
        speeds = speeds_for(pcie_frac, self._spec.shape)
        self._tune(replace(usual, speeds=speeds, force_odd_to_cpu=True, force_whole_layers=whole_layers))
        try:
            yield
        finally:
            self._tune(usual)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Run some steps inside this block, and then call `take_speeds`."""
        self._native.strata_gpu_start_timing()
        try:
            with self.forcing(pcie_frac=0):
                yield
        finally:
            self._native.strata_gpu_stop_timing()

    def take_speeds(self) -> Speeds:
        speeds = _NativeSpeeds()
        self._check_code(self._native.strata_gpu_take_speeds(speeds))
        return Speeds(*speeds).completed()

    @contextmanager
    def route_log(self, page: int) -> Iterator[None]:
        """A batch inside this block notes its routes on that page if the engine runs it, or else may follow them."""
        self._native.strata_gpu_turn_route_log(page)
        try:
            yield
        finally:
            self._native.strata_gpu_turn_route_log(_CLOSED)

    @property
    def route_follower(self) -> Any:
        """The callback for a context that is to break its routers' near-ties as the route log says."""
        return ctypes.cast(self._native.strata_gpu_follow_routes, llama.ggml_backend_sched_eval_callback)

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
        if self._context and (threads := llama.llama_n_threads(self._context.handle)) != self._tuning.threads:
            self._tune(replace(self._tuning, threads=threads))
        self._check_code(self._native.strata_gpu_take_failure())

    def counters(self) -> dict[str, int]:
        values = (ctypes.c_uint64 * len(_COUNTERS))()
        self._native.strata_gpu_counters(values)
        return {f"gpu_{name}": value for name, value in zip(_COUNTERS, values, strict=True)}
