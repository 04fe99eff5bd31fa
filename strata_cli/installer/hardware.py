"""Which of llama.cpp's GPU backends this machine can build, and whether it can compile at all."""

import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_LIST_WINDOWS_CARDS = ("powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).Name")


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
    homes = [system.environment[name] for name in ("CUDA_PATH", "CUDA_HOME") if name in system.environment]
    homes.append(str(system.root / "usr/local/cuda"))
    installed = (str(path) for home in homes if (path := Path(home, "bin", program)).exists())
    return system.which("nvcc") or next(installed, None)


def choose_accelerator(system: System) -> Accelerator:
    """STRATA_GPU=cuda, vulkan or none overrides the choice."""
    wish = system.environment.get("STRATA_GPU", "").strip().lower()
    if wish not in ("", "auto", "cuda", "vulkan", "none"):
        raise SetupError(f"STRATA_GPU can't be {wish!r}. Set it to cuda, vulkan or none.")
    if system.name == "Darwin":
        return Accelerator("Metal", ("-DGGML_METAL=ON",))  # llama-cpp-python always builds it there
    cards = set() if wish == "none" else _cards(system)
    nvcc, has_vulkan = _cuda_compiler(system), bool(system.environment.get("VULKAN_SDK") or system.which("glslc"))
    if wish == "cuda" or (nvcc and "NVIDIA" in cards and wish != "vulkan"):
        if not nvcc:
            raise SetupError("STRATA_GPU is cuda, and nvcc can't be found. Install the CUDA Toolkit.")
        return Accelerator("CUDA", ("-DGGML_CUDA=ON",), nvcc)
    if wish == "vulkan" or (cards and has_vulkan):
        return Accelerator("Vulkan", ("-DGGML_VULKAN=ON",))
    if not cards:
        return Accelerator("CPU")
    toolkit = (
        "NVIDIA's driver and CUDA Toolkit"
        if "NVIDIA" in cards
        else "the Vulkan SDK (on Debian: libvulkan-dev and glslc)"
    )
    found = f"Found a graphics card ({', '.join(sorted(cards))}) but no toolkit for it, so only the CPU will be used."
    return Accelerator("CPU", notice=f"{found} To use the card, install {toolkit}, and run the set-up again.")


def _windows_compiler(system: System) -> Compiler:
    installer = Path(system.environment.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio", "Installer")
    query = ["-latest", "-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    if system.which("cl") or system.output_of(
        [str(installer / "vswhere.exe"), *query, "-property", "installationPath"]
    ):
        return Compiler("Visual C++", {})
    if system.which("g++"):
        return Compiler("MinGW", {"CMAKE_GENERATOR": "Ninja", "CC": "gcc", "CXX": "g++"})
    raise SetupError(
        "Strata needs a C++ compiler. Install Visual Studio's build tools, then run this again:\n"
        '  winget install Microsoft.VisualStudio.2022.BuildTools --override "--passive --includeRecommended '
        '--add Microsoft.VisualStudio.Workload.VCTools"'
    )


def find_compiler(system: System) -> Compiler:
    if system.name == "Windows":
        return _windows_compiler(system)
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
