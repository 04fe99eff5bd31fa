"""What this computer has to offer, within any container's limits."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str  # ggml's, such as CUDA0
    description: str
    free: int
    total: int
    integrated: bool = False  # its memory is the system's RAM


@dataclass(frozen=True)
class Machine:
    ram: int  # that can be had without pushing anything else out
    cores: int
    gpus: tuple[Gpu, ...] = ()

    @property
    def gpu_descriptions(self) -> tuple[str, ...]:
        return tuple(gpu.description for gpu in self.gpus)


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


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """Physical cores: ggml's threads wait for each other by spinning, so one too many slows them all."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders(cgroups):
        with suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def processor_name() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()
