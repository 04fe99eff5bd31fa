"""Which of llama.cpp's GPU backends this machine can build, and whether it can compile at all."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_LIST_WINDOWS_CARDS = ("powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).Name")
_VULKAN_PARTS = {
    "the shader compiler, glslc": "[bB]in/glslc*",
    "Vulkan's headers": "[iI]nclude/vulkan/vulkan.h",
    "the SPIR-V headers": "[iI]nclude/spirv*/**/spirv.hpp",
}
_VULKAN_ADVICE = "the Vulkan SDK (on Debian: libvulkan-dev, glslc and spirv-headers)"
_VISUAL_CPP_ADVICE = (
    '  winget install Microsoft.VisualStudio.2022.BuildTools --override "--passive --includeRecommended '
    '--add Microsoft.VisualStudio.Workload.VCTools"'
)


def _output_of(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip() if result.returncode == 0 else ""


@dataclass(frozen=True)
class System:
    name: str  # Linux, Darwin or Windows
    processor: str
    environment: Mapping[str, str]
    which: Callable[[str], str | None]
    output_of: Callable[[Sequence[str]], str]  # empty if the command fails
    root: Path = Path("/")

    @classmethod
    def current(cls) -> "System":
        return cls(platform.system(), platform.machine(), os.environ, shutil.which, _output_of)


@dataclass(frozen=True)
class Accelerator:
    name: str
    cmake_arguments: tuple[str, ...] = ()
    cuda_compiler: str | None = None
    notice: str = ""


@dataclass(frozen=True)
class Compiler:
    name: str
    environment: Mapping[str, str]


class SetupError(Exception):
    """What is missing, and how to get it."""


def _cards(system: System) -> set[str]:
    """The makers of the graphics cards worth computing on."""
    cards = {"NVIDIA"} if "GPU" in system.output_of(["nvidia-smi", "-L"]) else set()
    if system.name == "Windows":
        names = system.output_of(_LIST_WINDOWS_CARDS)
        signs = {"NVIDIA": "NVIDIA", "Radeon": "AMD", "Arc": "Intel"}
        return cards | {maker for sign, maker in signs.items() if sign in names}
    for device in system.root.glob("sys/class/drm/card[0-9]/device"):
        if (vendor := device / "vendor").exists():
            discrete_intel = (device / "driver").resolve().name == "xe"
            cards.add("Intel" if discrete_intel else _PCI_VENDORS.get(vendor.read_text().strip(), ""))
    return cards - {""}


def _cuda_compiler(system: System) -> str | None:
    program = "nvcc.exe" if system.name == "Windows" else "nvcc"
    toolkits = [system.environment[name] for name in ("CUDA_PATH", "CUDA_HOME") if name in system.environment]
    toolkits.append(str(system.root / "usr/local/cuda"))
    installed = (str(path) for toolkit in toolkits if (path := Path(toolkit, "bin", program)).exists())
    return system.which("nvcc") or next(installed, None)


def _missing_for_vulkan(system: System) -> list[str]:
    glslc, sdk = system.which("glslc"), system.environment.get("VULKAN_SDK")
    prefixes = [system.root / "usr", system.root / "usr/local"]
    prefixes += [Path(sdk)] if sdk else []
    prefixes += [Path(glslc).parent.parent] if glslc else []
    return [part for part, pattern in _VULKAN_PARTS.items() if not any(any(p.glob(pattern)) for p in prefixes)]


def choose_accelerator(system: System) -> Accelerator:
    """STRATA_GPU=cuda, vulkan or none overrides the choice."""
    wish = system.environment.get("STRATA_GPU", "").strip().lower()
    if wish not in ("", "auto", "cuda", "vulkan", "none"):
        raise SetupError(f"STRATA_GPU can't be {wish!r}. Set it to cuda, vulkan or none.")
    if system.name == "Darwin":
        return Accelerator("Metal", ("-DGGML_METAL=ON",))  # llama-cpp-python always builds it there
    cards = set() if wish == "none" else _cards(system)
    nvcc, missing = _cuda_compiler(system), " or ".join(_missing_for_vulkan(system))
    if wish == "cuda" or (nvcc and "NVIDIA" in cards and wish != "vulkan"):
        if not nvcc:
            raise SetupError("STRATA_GPU is cuda, and nvcc can't be found. Install the CUDA Toolkit.")
        return Accelerator("CUDA", ("-DGGML_CUDA=ON",), nvcc)
    if wish == "vulkan" or (cards and not missing):  # CMake may know of more places
        doubt = f"Can't find {missing}. If the build fails, install {_VULKAN_ADVICE}." if missing else ""
        return Accelerator("Vulkan", ("-DGGML_VULKAN=ON",), notice=doubt)
    if not cards:
        return Accelerator("CPU")
    lack, toolkit = ("nvcc", "NVIDIA's driver and CUDA Toolkit") if "NVIDIA" in cards else (missing, _VULKAN_ADVICE)
    found = f"Found a graphics card ({', '.join(sorted(cards))}) but not {lack}, so only the CPU will be used."
    return Accelerator("CPU", notice=f"{found} To use the card, install {toolkit}, and run the set-up again.")


def _visual_cpp_variables(system: System) -> dict[str, str]:
    """Those of Visual Studio's 64-bit command prompt, or none if it is not installed."""
    vswhere = Path(system.environment.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    query = ["-latest", "-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    if not (studio := system.output_of([str(vswhere), *query, "-property", "installationPath"])):
        return {}
    prompt = ["cmd", "/d", "/c", "call", rf"{studio}\VC\Auxiliary\Build\vcvars64.bat", ">nul"]
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]  # `set` mangles non-ASCII
    return dict(json.loads(system.output_of([*prompt, "&&", *dump]) or "{}"))


def _windows_compiler(system: System, gpu: Accelerator | None) -> Compiler:
    # Ninja, because Visual Studio's own generator finds CUDA only if the toolkit has added its toolset to it, which it
    # doesn't to the build tools alone, and because MSBuild's logs are nested past the limit on a path's length.
    def using(c: str, cpp: str) -> dict[str, str]:
        return {"CMAKE_GENERATOR": "Ninja", "CC": c, "CXX": cpp, **system.environment}

    if (variables := _visual_cpp_variables(system)) or system.which("cl"):
        return Compiler("Visual C++", using("cl", "cl") | variables)
    if gpu and gpu.cuda_compiler:
        raise SetupError(
            "CUDA on Windows needs Visual C++. Install Visual Studio's build tools, then run this again:\n"
            f"{_VISUAL_CPP_ADVICE}\nOr set STRATA_GPU=none to do without the card."
        )
    if system.which("g++"):
        return Compiler("MinGW", using("gcc", "g++"))
    raise SetupError(
        f"Strata needs a C++ compiler. Install Visual Studio's build tools, then run this again:\n{_VISUAL_CPP_ADVICE}"
    )


def find_compiler(system: System, gpu: Accelerator | None = None) -> Compiler:
    if system.name == "Windows":
        return _windows_compiler(system, gpu)
    for name in filter(None, (system.environment.get("CXX"), "c++", "g++", "clang++")):
        if system.output_of([*name.split(), "--version"]):  # macOS has a stand-in that only offers to install one
            return Compiler(name, {})
    commands = {
        "xcode-select": "xcode-select --install",
        "apt-get": "sudo apt-get install build-essential",
        "dnf": "sudo dnf install gcc-c++",
        "pacman": "sudo pacman -S base-devel",
        "zypper": "sudo zypper install gcc-c++",
    }
    command = next((command for tool, command in commands.items() if system.which(tool)), "(install g++ or clang)")
    raise SetupError(f"Strata needs a C++ compiler. Install one, then run this again:\n  {command}")
