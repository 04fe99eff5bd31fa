"""The ways to get llama.cpp on this machine, the best first. The set-up keeps the first that works."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from strata_cli.installer import cuda, vulkan
from strata_cli.installer.compilers import has_compiler_for_gpus, site_packages
from strata_cli.installer.hardware import SetupError, System, graphics_cards

_BACKEND_OF_WISH = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan", "none": "CPU"}
_BEST_FIRST = ("CUDA", "ROCm", "Vulkan", "Metal", "CPU")
_OLDEST_ROCM = (6, 3)
_GET_VISUAL_CPP = (
    "Visual C++. Install Visual Studio's build tools, and run the set-up again:\n"
    '  winget install Microsoft.VisualStudio.2022.BuildTools --override "--passive --includeRecommended '
    '--add Microsoft.VisualStudio.Workload.VCTools"'
)


@dataclass(frozen=True)
class Recipe:
    backend: str  # CUDA, ROCm, Vulkan, Metal or CPU
    wheel: str | None = None  # the kind of prebuilt wheel, as its maker names it. None builds from source.
    llama_arguments: tuple[str, ...] = ()  # for CMake
    kernel_arguments: tuple[str, ...] = ("-DSTRATA_CUDA=OFF",)
    requirements: tuple[str, ...] = ()  # for pip, before anything is built
    environment: Mapping[str, str] = field(default_factory=dict)
    obstacle: str = ""  # why it can't be tried here, and the next step

    @property
    def wish(self) -> str:
        """The value of STRATA_GPU that asks for it."""
        return next((wish for wish, backend in _BACKEND_OF_WISH.items() if backend == self.backend), "auto")

    @property
    def rank(self) -> int:
        """Lower for a better backend."""
        return _BEST_FIRST.index(self.backend)


def gpu_wish(system: System) -> str:
    return system.environment.get("STRATA_GPU", "").strip().lower()


def _lack_of_compiler(system: System, needs: str) -> str:
    """The obstacle to a build for CUDA or ROCm, if any. `needs` starts its sentence."""
    if has_compiler_for_gpus(system):
        return ""
    return f"{needs} {_GET_VISUAL_CPP if system.name == 'Windows' else 'g++. Install it, and run the set-up again.'}"


def _installed_nvcc(system: System) -> str | None:
    program = "nvcc.exe" if system.name == "Windows" else "nvcc"
    toolkits = [system.environment[name] for name in ("CUDA_PATH", "CUDA_HOME") if name in system.environment]
    toolkits.append(str(system.root / "usr/local/cuda"))
    installed = (str(path) for toolkit in toolkits if (path := Path(toolkit, "bin", program)).exists())
    return system.which("nvcc") or next(installed, None)


def _cuda(system: System, venv: Path) -> Iterator[Recipe]:
    def recipe(plan: cuda.CudaPlan) -> Recipe:
        arguments = plan.llama_arguments, plan.kernel_arguments
        return Recipe("CUDA", plan.kind, *arguments, plan.requirements, plan.environment)

    driver, nvcc = cuda.find_driver(system), _installed_nvcc(system)
    if driver:
        yield from map(recipe, cuda.prebuilt_plans(system, driver))
    # An installed toolkit may be too old for the card, so the wheels' nvcc is tried after it.
    plans = (nvcc and cuda.toolkit_plan(nvcc), driver and cuda.source_plan(system, driver, site_packages(venv)))
    sources = [plan for plan in plans if plan]
    needs = "CUDA is the fastest way to use an NVIDIA card, but building for it needs"
    if not sources:
        lack = "the CUDA Toolkit, or a card and a driver for CUDA 13" if driver else "NVIDIA's driver"
        yield Recipe("CUDA", obstacle=f"{needs} {lack}. Install that, and run the set-up again.")
    elif obstacle := _lack_of_compiler(system, needs):
        yield Recipe("CUDA", obstacle=obstacle)
    else:
        yield from map(recipe, sources)


def _rocm(system: System) -> Iterator[Recipe]:
    """Nothing unless ROCm is installed."""
    named = [system.environment[name] for name in ("HIP_PATH", "ROCM_PATH") if name in system.environment]
    programs = [str(Path(folder, "bin/hipconfig")) for folder in (*named, str(system.root / "opt/rocm"))]
    for hipconfig in (*programs, "hipconfig"):
        if found := re.match(r"(\d+)\.(\d+)", system.output_of([hipconfig, "--version"])):
            break
    else:
        return
    version = int(found[1]), int(found[2])
    if version < _OLDEST_ROCM:
        needed = "{}.{}".format(*_OLDEST_ROCM)
        yield Recipe("ROCm", obstacle=f"ROCm is version {found[0]}, and llama.cpp needs {needed}. Update it to use it.")
        return
    home, tools = (Path(system.output_of([hipconfig, option])) for option in ("--rocmpath", "--hipclangpath"))
    variables = {"HIP_PATH": str(home), "ROCM_PATH": str(home), "HIPCXX": str(tools / "clang")}
    if system.name == "Windows":  # CMake has no HIP language there, so ROCm's Clang compiles everything
        variables |= {"CC": str(tools / "clang.exe"), "CXX": str(tools / "clang++.exe")}
        yield Recipe("ROCm", "hip-radeon")
    elif version[0] == 7:
        yield Recipe("ROCm", "rocm72")
    obstacle = _lack_of_compiler(system, "A build for ROCm needs")
    yield Recipe("ROCm", llama_arguments=("-DGGML_HIP=ON",), environment=variables, obstacle=obstacle)


def _vulkan(system: System) -> Iterator[Recipe]:
    yield Recipe("Vulkan", "vulkan")
    yield Recipe("Vulkan", llama_arguments=("-DGGML_VULKAN=ON",), obstacle=vulkan.missing_for_build(system))


def find_recipes(system: System, venv: Path) -> list[Recipe]:
    """STRATA_GPU keeps only those of one backend."""
    wish = gpu_wish(system)
    if wish not in ("", "auto", *_BACKEND_OF_WISH):
        raise SetupError(f"STRATA_GPU can't be {wish!r}. Set it to auto, cuda, hip, vulkan or none.")
    if system.name == "Darwin":  # llama-cpp-python always builds Metal there
        return [Recipe("Metal", "metal"), Recipe("Metal", llama_arguments=("-DGGML_METAL=ON",))]
    wanted = _BACKEND_OF_WISH.get(wish)
    cards = set() if wanted else graphics_cards(system)
    recipes: list[Recipe] = []
    if wanted == "CUDA" or "NVIDIA" in cards:
        recipes += _cuda(system, venv)
    if wanted == "ROCm" or "AMD" in cards:
        recipes += _rocm(system)
    if wanted == "Vulkan" or cards:
        recipes += _vulkan(system)
    if wanted in (None, "CPU"):
        recipes += [Recipe("CPU", "cpu"), Recipe("CPU")]
    return recipes or [Recipe("ROCm", obstacle="ROCm's hipconfig can't be found. Install ROCm, or set HIP_PATH.")]
