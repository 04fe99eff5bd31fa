"""Whether ggml's Vulkan backend can be built here. The build itself would take minutes to find out."""

import re
from pathlib import Path

from strata_cli.installer.hardware import System

_OLDEST_HEADERS = 272  # the VK_HEADER_VERSION that brought VK_EXT_layer_settings, which ggml uses
_HEADER_VERSION = re.compile(r"#define VK_HEADER_VERSION +(\d+)")
_CMAKE_DEFINITION = re.compile(r"""-D ?([\w-]+)(?::\w+)?=(?:"([^"]*)"|'([^']*)'|([^\s;]+))""")

_LOADERS = ("[lL]ib*/libvulkan.so", "lib/*/libvulkan.so", "[lL]ib/vulkan-1.lib", "lib/libvulkan-1.dll.a")
_SPIRV_PACKAGES = tuple(
    f"{folder}/SPIRV-HeadersConfig.cmake"
    for folder in ("*/cmake/SPIRV-Headers", "lib/*/cmake/SPIRV-Headers", "*/SPIRV-Headers/cmake", "[lL]ib/cmake")
)
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install libvulkan-dev glslc spirv-headers",
    "dnf": "sudo dnf install vulkan-loader-devel vulkan-headers glslc spirv-headers-devel",
    "pacman": "sudo pacman -S vulkan-icd-loader vulkan-headers shaderc spirv-headers",
}
_INSTALL_SDK = "Install the Vulkan SDK from vulkan.lunarg.com, open a new terminal in which VULKAN_SDK names its folder"
_TAKE_NEWER_HEADERS = (
    "Take newer ones with `micromamba create -p ~/vulkan -c conda-forge libvulkan-headers` (or with conda), "
    "set CMAKE_ARGS=-DVulkan_INCLUDE_DIR=$HOME/vulkan/include"
)


def _cmake_definitions(system: System) -> dict[str, str]:
    found = _CMAKE_DEFINITION.findall(system.environment.get("CMAKE_ARGS", ""))
    return {name: "".join(spellings) for name, *spellings in found}


def _prefixes(system: System) -> list[Path]:
    """Where CMake looks, in its order."""
    separator = ";" if system.name == "Windows" else ":"
    named = _cmake_definitions(system).get("CMAKE_PREFIX_PATH", "").split(";")
    named += system.environment.get("CMAKE_PREFIX_PATH", "").split(separator)
    named.append(system.environment.get("VULKAN_SDK", ""))
    prefixes = [*map(Path, filter(None, named)), system.root / "usr/local", system.root / "usr"]
    if system.name == "Windows" and (glslc := system.which("glslc")):  # there it also looks beside the PATH's folders
        prefixes.append(Path(glslc).parent.parent)
    return prefixes


def _find(system: System, *patterns: str) -> Path | None:
    return next((path for prefix in _prefixes(system) for pattern in patterns for path in prefix.glob(pattern)), None)


def _header_version(folder: Path) -> int | None:
    """None if the folder lacks the headers for C or those for C++."""
    try:
        match = _HEADER_VERSION.search((folder / "vulkan/vulkan_core.h").read_text("utf-8", errors="replace"))
    except OSError:
        return None
    return int(match[1]) if match and (folder / "vulkan/vulkan.hpp").exists() else None


def _missing_tools(system: System) -> list[str]:
    defined = _cmake_definitions(system)
    glslc = defined.get("Vulkan_GLSLC_EXECUTABLE") or _find(system, "[bB]in/glslc", "[bB]in/glslc.exe")
    parts = {
        "the shader compiler glslc": glslc or system.which("glslc"),
        "the SPIR-V headers": defined.get("SPIRV-Headers_DIR") or _find(system, *_SPIRV_PACKAGES),
        "Vulkan's loader library": defined.get("Vulkan_LIBRARY") or _find(system, *_LOADERS),
    }
    return [part for part, found in parts.items() if not found]


def _how_to_install(system: System) -> str:
    commands = (f"Run `{command}`" for tool, command in _INSTALL_COMMANDS.items() if system.which(tool))
    return next(commands, _INSTALL_SDK)


def missing_for_build(system: System) -> str:
    """What is missing or too old, and the next step. Empty if nothing is."""
    named = _cmake_definitions(system).get("Vulkan_INCLUDE_DIR")
    found = _find(system, "[iI]nclude/vulkan/vulkan.h")
    headers = Path(named) if named else found and found.parents[1]
    version = _header_version(headers) if headers else None
    if named and version is None:
        return (
            f"CMAKE_ARGS gives {named} as Vulkan_INCLUDE_DIR, and Vulkan's headers aren't there. "
            "Name the folder that holds vulkan/vulkan.hpp by its full path, and run the set-up again."
        )
    if missing := _missing_tools(system) + ([] if version else ["Vulkan's headers"]):
        return f"A Vulkan build can't find {' or '.join(missing)}. {_how_to_install(system)}, and run the set-up again."
    if version and version < _OLDEST_HEADERS:
        step = _INSTALL_SDK if system.name == "Windows" else _TAKE_NEWER_HEADERS
        return (
            f"Vulkan's headers in {headers} are too old: they are version {version}, and llama.cpp needs "
            f"{_OLDEST_HEADERS} or later. {step}, and run the set-up again."
        )
    return ""
