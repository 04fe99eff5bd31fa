"""What this computer has to offer, within any container's limits."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_TOPOLOGY = Path("/sys/devices/system/cpu")
_SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
_PERFORMANCE_CORES = ("/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu")


@dataclass(frozen=True)
class Gpu:
    name: str  # ggml's, such as CUDA0
    description: str
    free: int
    total: int
    integrated: bool = False  # its memory is the system's RAM
    pins_memory: bool = False  # it can give out pinned RAM, which uploads at the link's full speed
    offloads: bool = False  # it takes over a long batch's products whose weights are in RAM
    runs_strata_engine: bool = False
    largest_tensor: int | None = None  # bytes that it can compute with, if that is less than its memory


@dataclass(frozen=True)
class Machine:
    ram: int  # that can be had without pushing anything else out
    cores: int
    gpus: tuple[Gpu, ...] = ()

    @property
    def gpu_descriptions(self) -> tuple[str, ...]:
        return tuple(gpu.description for gpu in self.gpus)

    def gpus_take(self, tensor_bytes: int) -> bool:
        """ggml gives the CPU any work with a tensor that is too large for the GPU."""
        return all(gpu.largest_tensor is None or tensor_bytes <= gpu.largest_tensor for gpu in self.gpus)


@dataclass(frozen=True)
class Installation:
    """What a process that has loaded llama.cpp and Strata's kernels finds."""

    machine: Machine
    llama_version: str
    backends: tuple[str, ...]
    features: str
    kernels: str
    kernels_problem: str


def _cgroup_folders(root: Path) -> list[Path]:
    """This process's control group and all above it: any of them may set the limit."""
    with suppress(OSError, StopIteration):
        own = next(line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::/"))
        return [root / part for part in (Path(own), *Path(own).parents)]
    return [root]


def _memory_left(folder: Path, limit_name: str, usage_key: str) -> int | None:
    with suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit_name).read_text()) - int(usage[usage_key])  # cached files can be pushed out
    return None


def available_ram(cgroups: Path = _CGROUPS) -> int:
    limits = [_memory_left(folder, "memory.max", "anon") for folder in _cgroup_folders(cgroups)]
    limits.append(_memory_left(cgroups / "memory", "memory.limit_in_bytes", "total_rss"))
    return max(0, min([psutil.virtual_memory().available, *(limit for limit in limits if limit is not None)]))


def allowed_cpus() -> set[int]:
    """The logical CPUs in this process's affinity mask."""
    process = psutil.Process()
    return set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(os.cpu_count() or 1))


def _quotas(cgroups: Path) -> Iterator[int]:
    """In whole cores: a container that overruns its quota has every thread stopped."""
    for folder in _cgroup_folders(cgroups):
        with suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            yield int(quota) // int(period)
    with suppress(OSError, ValueError):
        quota, period = ((cgroups / "cpu" / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
        if int(quota) > 0:
            yield int(quota) // int(period)


def _fast_cores(cpus: set[int], topology: Path) -> int:
    """Counts the physical cores among `cpus` that have at least half the speed of the fastest."""
    if sys.platform == "darwin":
        with suppress(OSError, ValueError):
            return int(subprocess.run(_PERFORMANCE_CORES, capture_output=True, check=False).stdout)
    speeds = {}
    with suppress(OSError, ValueError):
        for folder in (topology / f"cpu{cpu}" for cpu in cpus):
            rating = next((path for name in _SPEED_FILES if (path := folder / name).exists()), None)
            speeds[(folder / "topology/thread_siblings_list").read_text()] = int(rating.read_text()) if rating else 1
        return sum(2 * speed >= max(speeds.values()) for speed in speeds.values())
    return min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))


def usable_cores(cgroups: Path = _CGROUPS, topology: Path = _TOPOLOGY) -> int:
    """How many threads to compute with. A second thread on a core would share its arithmetic units and its cache.

    Tasks go to whichever thread is free, so an efficiency core helps unless it is so slow that the rest wait for it.
    """
    return max(1, min([_fast_cores(allowed_cpus(), topology), *_quotas(cgroups)]))


def processor_name() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()
