"""Which of CUDA's releases fit the driver and the cards, and how to take one from NVIDIA's wheels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from strata_cli.installer.hardware import System

Version = tuple[int, int]

_PASCAL, _TURING, _ADA = (6, 0), (7, 5), (8, 9)  # compute capabilities
_LIBRARIES = ("cudart", "cublas", "nvrtc")
_COMPILER = ("nvcc", "crt", "nvvm", "cccl", "nvml")


@dataclass(frozen=True)
class Driver:
    cuda: Version  # the newest release that it supports
    cards: tuple[Version, ...]  # the compute capability of each


@dataclass(frozen=True)
class CudaPlan:
    """One way to get llama.cpp and Strata's kernels for CUDA."""

    kind: str | None  # of the prebuilt llama.cpp, such as cu130. None if it is to be built.
    requirements: tuple[str, ...]  # for pip, before either is built or loaded
    kernel_arguments: tuple[str, ...]  # for CMake
    llama_arguments: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # for both builds


@dataclass(frozen=True)
class _Release:
    """A release of CUDA that llama-cpp-python's maker builds with, and the cards that those wheels have code for."""

    number: tuple[int, int, int]
    oldest_card: Version
    newest_card: Version | None = None  # None if there is PTX, which the driver compiles for any later card
    on_windows: bool = True

    def fits(self, system: System, driver: Driver) -> bool:
        # A driver runs a later minor release's machine code, but not its PTX.
        if self.number[:2] > driver.cuda or (system.name == "Windows" and not self.on_windows):
            return False
        return all(self.oldest_card <= card <= (self.newest_card or card) for card in driver.cards)

    def requirements(self, *parts: str) -> tuple[str]:
        """NVIDIA's `cuda-toolkit` is empty. Each of its extras names the wheel of one part of that release."""
        return (f"cuda-toolkit[{','.join(parts)}]=={'.'.join(map(str, self.number))}",)

    @property
    def kernel_arguments(self) -> tuple[str, ...]:
        return ("-DSTRATA_CUDA=ON", "-DSTRATA_NVRTC={}.{}".format(*self.number))


_RELEASES = (
    _Release((13, 2, 1), _TURING),
    _Release((13, 0, 2), _TURING),
    _Release((12, 5, 1), _PASCAL),
    _Release((12, 4, 1), _PASCAL),
    _Release((12, 3, 2), _PASCAL, on_windows=False),
    _Release((12, 2, 2), _PASCAL, on_windows=False),
    _Release((12, 1, 1), _PASCAL, on_windows=False),
    _Release((11, 8, 0), _PASCAL, _ADA),
)


def find_driver(system: System) -> Driver | None:
    """None unless NVIDIA's driver is installed and has a card."""
    cuda = re.search(r"CUDA (?:UMD )?Version\s*: *(\d+)\.(\d+)", system.output_of(["nvidia-smi"]))
    listing = system.output_of(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    cards = tuple((int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d+)", listing, re.MULTILINE))
    return Driver((int(cuda[1]), int(cuda[2])), cards) if cuda and cards else None


def prebuilt_plans(system: System, driver: Driver) -> list[CudaPlan]:
    """Those that fit, best first. They need no nvcc, and so no Visual C++."""
    return [
        CudaPlan("cu{}{}".format(*release.number), release.requirements(*_LIBRARIES), release.kernel_arguments)
        for release in _RELEASES
        if release.fits(system, driver)
    ]


def toolkit_plan(nvcc: str) -> CudaPlan:
    """Builds with an installed CUDA Toolkit."""
    return CudaPlan(None, (), ("-DSTRATA_CUDA=ON", "-DSTRATA_NVRTC="), ("-DGGML_CUDA=ON",), {"CUDACXX": nvcc})


def source_plan(system: System, driver: Driver, site_packages: Path) -> CudaPlan | None:
    """Builds with nvcc from the wheels, which needs g++ or Visual C++. None unless CUDA 13 fits: 12's have no nvcc."""
    release = next((release for release in _RELEASES if release.fits(system, driver)), None)
    if release is None or release.number[0] < 13:
        return None
    toolkit = site_packages / "nvidia" / f"cu{release.number[0]}"
    nvcc = toolkit / "bin" / ("nvcc.exe" if system.name == "Windows" else "nvcc")
    libraries = Path(__file__).with_name("cuda_wheels.cmake")
    return CudaPlan(
        None,
        release.requirements(*_LIBRARIES, *_COMPILER),
        release.kernel_arguments,
        ("-DGGML_CUDA=ON", f"-DCMAKE_PROJECT_ggml_INCLUDE={libraries.as_posix()}"),
        {"CUDACXX": nvcc.as_posix(), "CUDAToolkit_ROOT": toolkit.as_posix()},
    )
