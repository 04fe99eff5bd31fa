"""The C++ compiler that the set-up builds with: the system's own, or else Zig's, which pip can install."""

import json
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from strata_cli.installer.hardware import SetupError, System

ZIG = "Zig"
_ZIG_PACKAGE = "ziglang==0.17.1"  # exact: its command line changes between releases


@dataclass(frozen=True)
class Compiler:
    name: str
    environment: Mapping[str, str]
    requirements: tuple[str, ...] = ()


def site_packages(venv: Path) -> Path:
    return Path(sysconfig.get_path("platlib", "venv", {"base": str(venv), "platbase": str(venv)}))


def _visual_studio(system: System) -> str:
    """Its folder, or nothing if it is not installed with its C++ tools."""
    vswhere = Path(system.environment.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    query = ["-latest", "-products", "*", "-requires", "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"]
    return system.output_of([str(vswhere), *query, "-property", "installationPath"])


def _visual_cpp_variables(system: System) -> dict[str, str]:
    """Those of Visual Studio's 64-bit command prompt, or none if it is not installed."""
    if not (studio := _visual_studio(system)):
        return {}
    prompt = ["cmd", "/d", "/c", "call", rf"{studio}\VC\Auxiliary\Build\vcvars64.bat", ">nul"]
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]  # `set` mangles non-ASCII
    return dict(json.loads(system.output_of([*prompt, "&&", *dump]) or "{}"))


def _zig(venv: Path) -> Compiler:
    cache = str(venv / "setup" / "zig")
    variables = {
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_TOOLCHAIN_FILE": Path(__file__).with_name("zig.cmake").as_posix(),
        "STRATA_ZIG_FOLDER": (site_packages(venv) / "ziglang").as_posix(),
        "ZIG_GLOBAL_CACHE_DIR": cache,
        "ZIG_LOCAL_CACHE_DIR": cache,
    }
    return Compiler(ZIG, variables, (_ZIG_PACKAGE,))


def _windows_compiler(system: System) -> Compiler | None:
    # Ninja, because Visual Studio's own generator finds CUDA only if the toolkit has added its toolset to it, which it
    # doesn't to the build tools alone, and because MSBuild's logs are nested past the limit on a path's length.
    def using(c: str, cpp: str) -> dict[str, str]:
        return {"CMAKE_GENERATOR": "Ninja", "CC": c, "CXX": cpp, **system.environment}

    if (variables := _visual_cpp_variables(system)) or system.which("cl"):
        return Compiler("Visual C++", using("cl", "cl") | variables)
    return Compiler("MinGW", using("gcc", "g++")) if system.which("g++") else None


def _unix_compiler(system: System) -> Compiler | None:
    for name in filter(None, (system.environment.get("CXX"), "c++", "g++", "clang++")):
        if system.output_of([*name.split(), "--version"]):  # macOS has a stand-in that only offers to install one
            return Compiler(name, {})
    return None


def has_compiler_for_gpus(system: System) -> bool:
    """nvcc and ROCm's Clang lean on the system's own compiler, which on Windows must be Visual C++."""
    return bool(_visual_studio(system) or system.which("cl") if system.name == "Windows" else _unix_compiler(system))


def find_compiler(system: System, venv: Path) -> Compiler:
    if own := _windows_compiler(system) if system.name == "Windows" else _unix_compiler(system):
        return own
    if system.name == "Darwin":  # Metal needs Apple's own headers
        raise SetupError("Strata needs Apple's compiler. Install it, then run this again:\n  xcode-select --install")
    return _zig(venv)
