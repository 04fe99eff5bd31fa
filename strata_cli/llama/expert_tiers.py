"""Sets up the disk and GPU tiers as the plan says, and keeps count of where experts were found."""

import re
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.expert_use import ExpertUse
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.mapping import drop_pages, mapped_ranges
from strata_cli.planning.plan import DISK, RAM, Part, Plan
from strata_cli.planning.profile import NewerProfileError, model_name, read_profile, write_profile
from strata_cli.planning.shape import EXPERT_TENSOR
from strata_cli.planning.spec import ModelSpec

_ROLES = {"gate": (0,), "up": (1,), "gate_up": (0, 1), "down": (2,)}
_PROFILE_SECONDS = 60


class ExpertReadError(StrataError):
    """The last step's results are wrong, but the model can go on."""


class ExpertTiers:
    def __init__(self, spec: ModelSpec, plan: Plan, kernels: Kernels | None, notice: Callable[[str], None]) -> None:
        self._spec, self._plan, self._kernels, self._notice = spec, plan, kernels, notice
        self._shape = (len(spec.shape.layers), spec.shape.experts)
        self._model_name = model_name(spec.shards.header)
        self._owns_profile = not spec.options.expert_profile
        self._earlier = self._read_profile()
        self._save_at = time.monotonic() + _PROFILE_SECONDS
        self._routes_per_token = spec.shape.experts_used * sum(bool(layer.expert_bytes) for layer in spec.shape.layers)
        self.streams_experts = plan.experts_on_host and any(not h.startswith((RAM, "RPC")) for h in plan.homes)
        self.gpu_engine = "llama" if plan.size(Part.EXPERT_CACHE) else None
        self._tiered = self._on_disk = False
        self._dropped_each_step: list[tuple[int, int]] = []

        if self.gpu_engine and spec.options.expert_engine == "strata":
            self._open_gpu_tier()
        if plan.size(Part.EXPERTS, DISK):
            self._open_disk_tier()
        if self._tiered or plan.gpu_layers:
            # Loading reads the whole file in, though what went to a GPU or stays on disk isn't needed there.
            drop_pages(mapped_ranges(spec, experts_only=False))
        self._counted = self.counters()
        self._saved_routes = self._counted.get("routes", 0)

    def _read_profile(self) -> list[list[int]]:
        try:
            return read_profile(self._spec.profile, self._model_name, *self._shape)
        except StrataError as error:
            if not self._owns_profile:
                raise
            self._owns_profile = not isinstance(error, NewerProfileError)
            return np.zeros(self._shape, int).tolist()

    def _describe_experts(self, kernels: Kernels) -> None:
        for path, header in zip(self._spec.shards.paths, self._spec.shards.headers, strict=True):
            for tensor in header.tensors:
                match = re.fullmatch(EXPERT_TENSOR, tensor.name)
                roles = _ROLES[match[2]] if match and int(match[1]) < self._shape[0] else ()
                for part, role in enumerate(roles):
                    start = header.data_start + tensor.offset + part * tensor.size // tensor.shape[2] // 2
                    layer = int(tensor.name.split(".")[1])
                    kernels.describe_experts(layer, role, path, start, tensor, tensor.shape[1] // len(roles))

    def _open_gpu_tier(self) -> None:
        homes = {layer: home for layer, home in enumerate(self._plan.homes[:-1]) if home != RAM}
        if not self._kernels:
            problem = "it is part of Strata's kernels, which are off"
        elif not all(home.startswith("CUDA") for home in homes.values()):
            problem = "it needs CUDA devices"
        else:
            self._describe_experts(self._kernels)
            for layer, home in homes.items():
                budget = self._plan.size(Part.EXPERT_CACHE, home)
                if self._spec.shape.layers[layer].expert_bytes:
                    self._kernels.assign_layer(layer, int(home.removeprefix("CUDA")), budget, self._earlier[layer])
            problem = self._kernels.open_gpu_tier(self._spec.options.adapt_swaps)
        if problem:
            self.close()
            self._notice(f"Strata's GPU expert cache can't be used: {problem}. Using llama.cpp's.")
        else:
            self.gpu_engine, self._tiered = "strata", True

    def _open_disk_tier(self) -> None:
        roles = {match[2] for t in self._spec.shards.tensors if (match := re.fullmatch(EXPERT_TENSOR, t.name))}
        if not self._kernels or not roles & {"gate", "gate_up"}:
            self._notice("Without Strata's expert kernels, the system decides which experts stay in RAM.")
            return
        self._describe_experts(self._kernels)
        if problem := self._kernels.open_disk_tier(self._plan.size(Part.EXPERTS, RAM)):
            raise EngineError(f"Can't keep experts on disk: {problem}.\nTry another --ram-budget-gib.")
        self._tiered = self._on_disk = True
        if self._plan.gpu_layers:  # uploads to a GPU read the mapping
            self._dropped_each_step = mapped_ranges(self._spec, experts_only=True)

    def warm(self, progress: Callable[[float], None]) -> None:
        """Reads the profile's busiest experts from disk into RAM."""
        if not (self._kernels and self._on_disk):
            return
        for layer, counts in enumerate(self._earlier):
            if any(counts):
                self._kernels.warm_layer(layer, counts)
                progress((layer + 1) / len(self._earlier))
        self._check(self._kernels)
        self._counted = self.counters()

    def _check(self, kernels: Kernels) -> None:
        if problem := kernels.gpu_error():
            raise EngineError(problem)
        if problem := kernels.take_disk_error():
            self._counted = self.counters()
            raise ExpertReadError(f"Strata {problem}. Check the drive, and run `strata models verify`.")

    def close(self) -> None:
        if self._kernels:
            self._kernels.close_tiers()

    def counters(self) -> dict[str, int]:
        if not self._kernels:
            return {}
        return {"routes": int(self._kernels.routing_counts(*self._shape).sum()), **self._kernels.counters()}

    def routing(self) -> list[list[int]] | None:
        return self._kernels.routing_counts(*self._shape).tolist() if self._kernels and self._shape[1] else None

    def after_step(self, tokens: int) -> ExpertUse:
        if not self._kernels:
            return ExpertUse()
        routed = tokens * self._routes_per_token
        if not (self._tiered or self._plan.gpu_layers):
            return ExpertUse(ram=routed, hits=routed)
        self._check(self._kernels)
        drop_pages(self._dropped_each_step)
        before, self._counted = self._counted, self.counters()
        step = {name: count - before[name] for name, count in self._counted.items()}
        # What llama.cpp runs on a GPU never reaches Strata's kernels, be it a hit in its cache or an upload.
        on_cpu = step["routes"] - step["gpu_routes"]
        gpu, ram = max(0, routed - on_cpu) if self._plan.gpu_layers else 0, on_cpu - step["disk_routes"]
        hits = gpu if self.gpu_engine or not self._plan.experts_on_host else ram
        return ExpertUse(gpu, ram, step["disk_routes"], hits, step["disk_bytes"], step["gpu_bytes"])

    def save_profile(self, *, now: bool = False) -> None:
        """Keeps the pack's profile up to date: every so often, or `now`. Cheap enough to call after each step."""
        # llama.cpp's cache leaves only the cold experts for Strata to count.
        if not (self._kernels and self._tiered) or self.gpu_engine == "llama" or not self._owns_profile:
            return
        if self._counted["routes"] == self._saved_routes or not (now or time.monotonic() > self._save_at):
            return
        self._saved_routes, self._save_at = self._counted["routes"], time.monotonic() + _PROFILE_SECONDS
        # Old counts fade, since busy experts differ from task to task.
        faded = (np.array(self._earlier) * 0.75).astype(np.uint64)
        counts = self._kernels.routing_counts(*self._shape) + faded
        with suppress(OSError):
            write_profile(self._spec.profile, self._model_name, counts.tolist())
