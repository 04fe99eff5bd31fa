"""The speeds by which Strata's GPU engine divides a layer's misses between the bus and the CPU."""

from dataclasses import dataclass, replace

from strata_cli.planning.shape import ModelShape

# An eight-core PC, for --pcie-frac, which gives only the bus's speed against the CPU's. No such PC has been measured.
# In docs/performance.md two cores read 642 tokens a second, each through 55 MB of experts, which take 77% of the time.
# That is 23 GB/s a core, or about 200 for eight. The read is what is left of an assumed 50 GB/s for a single token.
_CPU_ROUTE = 1 / 200e9
_CPU_READ = 1 / 50e9 - _CPU_ROUTE
_UNPINNED_SLOWDOWN = 4
_GPU_SHARE = 0.04  # a layer's dense part on the GPU, against the same tokens' routes on the CPU
_LEAST_SHARE = 1e-9


@dataclass(frozen=True)
class Speeds:
    """In seconds for each byte of an expert, but for the last. As in kernels/gpu/division.h."""

    pinned_upload: float
    unpinned_upload: float
    cpu_read: float  # once for each expert
    cpu_route: float  # and again for each route to it
    gpu_token: float  # seconds for one token between two expert blocks

    @property
    def pcie_frac(self) -> float:
        """The share of a single token's misses that the bus takes."""
        cpu = self.cpu_read + self.cpu_route
        return cpu / ((cpu + self.pinned_upload) or 1)

    def completed(self) -> "Speeds":
        """Where experts lie in only one kind of memory, only that kind's uploads have been timed."""
        either = self.pinned_upload or self.unpinned_upload
        return replace(self, pinned_upload=either, unpinned_upload=self.unpinned_upload or either)


def speeds_for(pcie_frac: float, shape: ModelShape) -> Speeds:
    upload = (_CPU_READ + _CPU_ROUTE) * (1 - pcie_frac) / max(pcie_frac, _LEAST_SHARE)
    bytes_routed = shape.largest_expert_layer * shape.experts_used / shape.experts
    return Speeds(upload, upload * _UNPINNED_SLOWDOWN, _CPU_READ, _CPU_ROUTE, _GPU_SHARE * bytes_routed * _CPU_ROUTE)
