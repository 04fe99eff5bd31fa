"""The machine that the set-up is running on, and its graphics cards."""

import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_LIST_WINDOWS_CARDS = ("powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).Name")


class SetupError(Exception):
    """What is missing, and how to get it."""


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


def graphics_cards(system: System) -> set[str]:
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
