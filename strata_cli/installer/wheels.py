"""Where prebuilt wheels of llama-cpp-python come from, and which of them can be had."""

import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from strata_cli.installer.hardware import SetupError, System

_MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_OWN_SOURCE = re.compile(r"^\S+\.(index-url|extra-index-url|find-links|no-index)=", re.MULTILINE)
_QUICKLY = ("--retries", "0", "--timeout", "5", "--disable-pip-version-check", "--no-input")
_LONGEST_LOOKUP_SECONDS = 60  # for a server that answers drop by drop


def _setting(system: System) -> str:
    return system.environment.get("STRATA_WHEELS", "").strip()


def wants_no_wheel(system: System) -> bool:
    return _setting(system).lower() == "none"


def wheels_address(system: System) -> str:
    """Empty unless STRATA_WHEELS names a place."""
    return "" if wants_no_wheel(system) else _setting(system)


@dataclass(frozen=True)
class WheelSource:
    index: str | None  # holds KIND/llama-cpp-python/. None stands for the package sources that pip was given.

    def pip_variables(self, kind: str) -> dict[str, str]:
        if self.index is None:
            return {}
        return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{self.index}/{kind}/llama-cpp-python/"}

    @property
    def advice(self) -> str:
        """For a user who finds no wheel here."""
        return "" if self.index else f"To look in its maker's index instead, set STRATA_WHEELS={_MAKERS_INDEX}"

    def __str__(self) -> str:
        if self.index is None:
            return "pip's own package sources"
        return "the index of its maker" if self.index == _MAKERS_INDEX else "STRATA_WHEELS"


def find_wheel_source(system: System, python: Path) -> WheelSource:
    """The maker's index is contacted only if neither the user nor pip's configuration names another source."""
    setting = _setting(system)
    if setting.lower().startswith(("http://", "https://", "file://")):
        return WheelSource(setting.rstrip("/"))
    if setting and not Path(setting).expanduser().is_dir():
        raise SetupError(f"STRATA_WHEELS can't be {setting!r}. Set it to an index's address, a folder or none.")
    if setting:
        return WheelSource(Path(setting).expanduser().resolve().as_uri())
    command = [str(python), "-m", "pip", "config", "list"]
    listing = subprocess.run(command, env=system.environment, capture_output=True, check=False)
    has_own_sources = listing.returncode != 0 or _OWN_SOURCE.search(listing.stdout.decode(errors="replace"))
    return WheelSource(None if has_own_sources else _MAKERS_INDEX)


def available_kinds(
    system: System, python: Path, source: WheelSource, requirement: str, kinds: Sequence[str], log: Path
) -> set[str]:
    """Those that have a wheel for this machine. All are asked for at once, and pip's answers are left in `log`."""
    name, _, version = requirement.partition("==")
    # Asked for a version that there isn't, pip lists those that there are. `pip index` would count source packages.
    command = [str(python), "-m", "pip", "install", "--dry-run", "--only-binary", ":all:", *_QUICKLY, f"{name}==0"]

    def ask(kind: str) -> str:
        variables = {**system.environment, **source.pip_variables(kind)}
        try:
            result = subprocess.run(
                command, env=variables, capture_output=True, timeout=_LONGEST_LOOKUP_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return "There was no answer.\n"
        return (result.stdout + result.stderr).decode(errors="replace")

    with ThreadPoolExecutor(max(len(kinds), 1)) as pool:
        answers = dict(zip(kinds, pool.map(ask, kinds), strict=True))
    log.write_text("".join(f"{kind}:\n{answer}\n" for kind, answer in answers.items()), encoding="utf-8")
    listed = re.compile(rf"\(from versions:[^)]* {re.escape(version)}[,)]")
    return {kind for kind, answer in answers.items() if listed.search(answer)}
