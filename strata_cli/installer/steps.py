"""The steps of the set-up, each of which is skipped while what it depends on is unchanged."""

import hashlib
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from strata_cli.installer.hardware import Accelerator, Compiler, System

_GIB_PER_BUILD_JOB = 2


@dataclass(frozen=True)
class Step:
    name: str
    description: str
    command: Sequence[str]
    depends_on: object
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.command, self.depends_on]).encode()).hexdigest()


def environment_python(root: Path, system: System) -> Path:
    return root / ".venv" / ("Scripts/python.exe" if system.name == "Windows" else "bin/python")


def _build_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not hasattr(os, "sysconf"):
        return min(cores, 8)
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30
    return max(1, min(cores, gib // _GIB_PER_BUILD_JOB))


def _kernel_sources(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(
        path for path in (root / "kernels").rglob("*") if path.is_file() and "tests" not in path.relative_to(root).parts
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def plan_steps(
    root: Path, system: System, compiler: Compiler | None, gpu: Accelerator, extras: Sequence[str]
) -> list[Step]:
    settings = (root / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(settings)["project"]
    llama = next(requirement for requirement in project["dependencies"] if requirement.startswith("llama-cpp-python"))
    pip = [str(environment_python(root, system)), "-m", "pip", "install", "--disable-pip-version-check"]
    building = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(_build_jobs()),
        **(compiler.environment if compiler else {}),
        **system.environment,
    }
    building |= {"CUDACXX": gpu.cuda_compiler} if gpu.cuda_compiler else {}
    # A user's own arguments come last, and so win.
    arguments = " ".join(
        ["-DGGML_RPC=ON", "-DLLAMA_OPENSSL=OFF", *gpu.cmake_arguments, building.get("CMAKE_ARGS", "")]
    ).strip()
    return [
        Step(
            "llama.cpp",
            f"Building llama.cpp for {gpu.name} (only once, but it takes a good few minutes)",
            # pip would reuse a wheel from its cache, or the installed one, whatever it was built for.
            [
                *pip,
                "--verbose",
                "--no-deps",
                "--force-reinstall",
                "--no-cache-dir",
                "--no-binary",
                "llama-cpp-python",
                llama,
            ],
            arguments,
            {**building, "CMAKE_ARGS": arguments},
        ),
        Step(
            "strata",
            "Building Strata's kernels and installing its libraries",
            [*pip, "--verbose", "--editable", str(root)],
            [settings, _kernel_sources(root), gpu.name],
            {**building, "CMAKE_ARGS": f"-DSTRATA_CUDA={'ON' if gpu.cuda_compiler else 'OFF'}"},
        ),
        *(
            Step(
                extra, f"Installing the {extra} tools", [*pip, *project["optional-dependencies"][extra]], None, building
            )
            for extra in extras
        ),
    ]
