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
_HERE = Path(__file__).parent
_INSTALL = ("install", "--disable-pip-version-check")
# An isolated build would fetch its tools again, and start from nothing since they are at a new path.
_BUILD = ("--verbose", "--no-deps", "--no-build-isolation")
_LLAMA_ARGUMENTS = (
    "-DGGML_RPC=ON",
    "-DMTMD_VIDEO=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
    "-DGGML_CCACHE=OFF",  # pip builds in a new folder each time, so nothing would be found in it
)


@dataclass(frozen=True)
class Step:
    name: str
    description: str
    command: Sequence[str]
    depends_on: object
    environment: Mapping[str, str] = field(default_factory=dict)
    after: Sequence[str] = ()  # steps that must be over before it starts. Others run beside it.
    optional: bool = False  # a head start on later work: never waited for, and free to fail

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


def _llama_step(python: str, requirement: str, gpu: Accelerator, building: Mapping[str, str]) -> Step:
    # A user's own arguments come last, and so win.
    arguments = " ".join([*_LLAMA_ARGUMENTS, *gpu.cmake_arguments, building.get("CMAKE_ARGS", "")]).strip()
    trimming = f"cmake.define.CMAKE_PROJECT_llama_cpp_INCLUDE={(_HERE / 'llama_cpp.cmake').as_posix()}"
    # pip would reuse a wheel from its cache, or the installed one, whatever it was built for.
    afresh = ["--force-reinstall", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
    pip = [python, "-P", str(_HERE / "lean_pip.py"), *_INSTALL, *_BUILD]
    return Step(
        "llama.cpp",
        f"Building llama.cpp for {gpu.name} (only once, but it takes a few minutes)",
        [*pip, *afresh, "--config-settings", trimming, requirement],
        arguments,
        {**building, "CMAKE_ARGS": arguments},
        after=["tools"],
    )


def _kernels_step(python: str, root: Path, settings: str, gpu: Accelerator, building: Mapping[str, str]) -> Step:
    # The build folder is kept, so that a change compiles only what it touches.
    folder = root / ".venv" / "setup" / f"kernels-{gpu.name.lower()}"
    kept = "build-dir=" + folder.as_posix().replace("{", "{{").replace("}", "}}")
    native = "OFF" if "GGML_NATIVE=OFF" in building.get("CMAKE_ARGS", "") else "ON"  # as llama.cpp is built
    return Step(
        "kernels",
        "Building Strata's kernels",
        [python, "-m", "pip", *_INSTALL, *_BUILD, "--config-settings", kept, "--editable", str(root)],
        [settings, native, _kernel_sources(root)],
        {**building, "CMAKE_ARGS": f"-DSTRATA_NATIVE={native} -DSTRATA_CUDA={'ON' if gpu.cuda_compiler else 'OFF'}"},
        after=["tools", "libraries"],
    )


def plan_steps(
    root: Path, system: System, compiler: Compiler | None, gpu: Accelerator, extras: Sequence[str]
) -> list[Step]:
    text = (root / "pyproject.toml").read_text(encoding="utf-8")
    settings, python = tomllib.loads(text), str(environment_python(root, system))
    libraries = list(settings["project"]["dependencies"])
    llama = libraries.pop(next(n for n, name in enumerate(libraries) if name.startswith("llama-cpp-python")))
    building = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(_build_jobs()),
        **system.environment,
        **(compiler.environment if compiler else {}),
        **({"CUDACXX": gpu.cuda_compiler} if gpu.cuda_compiler else {}),
    }

    def installing(name: str, what: str, requirements: Sequence[str], *after: str) -> Step:
        return Step(name, f"Installing {what}", [python, "-m", "pip", *_INSTALL, *requirements], None, building, after)

    tools = [*settings["build-system"]["requires"], "cmake>=3.24", "ninja"]
    return [
        installing("tools", "the build tools", tools),
        _llama_step(python, llama, gpu, building),
        installing("libraries", "the libraries", libraries, "tools"),
        _kernels_step(python, root, text, gpu, building),
        installing("bindings", "what llama.cpp's bindings need", [llama], "llama.cpp", "kernels"),
        *(
            installing(extra, f"the {extra} tools", settings["project"]["optional-dependencies"][extra], "bindings")
            for extra in extras
        ),
    ]


def model_step(root: Path, system: System, arguments: Sequence[str]) -> Step:
    """Fetches the model that `strata ARGUMENTS` is going to ask for."""
    return Step(
        "model",
        "",  # no description, since there may be no model to fetch
        [str(environment_python(root, system)), "-P", "-m", "strata_cli.commands.prefetch", *arguments],
        None,
        {**system.environment, "PYTHONPATH": str(root)},
        after=["libraries"],
        optional=True,
    )
