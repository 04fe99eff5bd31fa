"""The steps of the set-up, each of which is skipped while what it depends on is unchanged."""

import hashlib
import json
import os
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from strata_cli.installer.compilers import ZIG, Compiler
from strata_cli.installer.hardware import System
from strata_cli.installer.recipes import Recipe
from strata_cli.installer.wheels import WheelSource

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
    tries_recipe: bool = False  # if it fails, another recipe may still work

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.command, self.depends_on]).encode()).hexdigest()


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


def venv_python(root: Path, system: System) -> Path:
    return root / ".venv" / ("Scripts/python.exe" if system.name == "Windows" else "bin/python")


class Planner:
    """Makes the steps. Their fingerprints depend on neither `compiler` nor `wheels`, which take time to find."""

    def __init__(
        self, root: Path, system: System, compiler: Compiler | None = None, wheels: WheelSource | None = None
    ) -> None:
        self._root, self._system, self._compiler, self._wheels = root, system, compiler, wheels
        self.python = venv_python(root, system)
        self._text = (root / "pyproject.toml").read_text(encoding="utf-8")
        self._settings = tomllib.loads(self._text)
        dependencies: list[str] = self._settings["project"]["dependencies"]
        self.llama_requirement = next(name for name in dependencies if name.startswith("llama-cpp-python"))
        self._libraries = [name for name in dependencies if name != self.llama_requirement]
        self._pip = [str(self.python), "-m", "pip", *_INSTALL]

    def _building(self, recipe: Recipe) -> dict[str, str]:
        variables = {
            "CMAKE_BUILD_PARALLEL_LEVEL": str(_build_jobs()),
            **self._system.environment,
            **(self._compiler.environment if self._compiler else {}),
            **recipe.environment,
        }
        # Vulkan's shader generator is a CMake project of its own, which finds Ninja only on the PATH.
        return variables | {"PATH": os.pathsep.join(filter(None, (variables.get("PATH"), str(self.python.parent))))}

    def _installing(self, name: str, what: str, requirements: Sequence[str], *after: str) -> Step:
        command, variables = [*self._pip, *requirements], self._system.environment
        return Step(name, f"Installing {what}", command, None, variables, after, tries_recipe=name == "cuda")

    def llama_step(self, recipe: Recipe) -> Step:
        return self._taking_wheel(recipe.backend, recipe.wheel) if recipe.wheel else self._building_llama(recipe)

    def _taking_wheel(self, backend: str, kind: str) -> Step:
        return Step(
            "llama.cpp",
            f"Installing a prebuilt llama.cpp for {backend}",
            [*self._pip, "--no-deps", "--force-reinstall", "--only-binary", ":all:", self.llama_requirement],
            kind,
            {**self._system.environment, **(self._wheels.pip_variables(kind) if self._wheels else {})},
            after=["tools", "cuda"],  # it can't load without those, and replaces one that can
            tries_recipe=True,
        )

    def _building_llama(self, recipe: Recipe) -> Step:
        building = self._building(recipe)
        ours = shlex.join([*_LLAMA_ARGUMENTS, *recipe.llama_arguments])
        arguments = f"{ours} {building.get('CMAKE_ARGS', '')}".strip()  # a user's own come last, and so win
        trimming = f"cmake.define.CMAKE_PROJECT_llama_cpp_INCLUDE={(_HERE / 'llama_cpp.cmake').as_posix()}"
        # pip would reuse a wheel from its cache, or the installed one, whatever it was built for.
        afresh = ["--force-reinstall", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
        pip = [str(self.python), "-P", str(_HERE / "lean_pip.py"), *_INSTALL, *_BUILD]
        return Step(
            "llama.cpp",
            f"Building llama.cpp for {recipe.backend} (only once, but it takes a few minutes)",
            [*pip, *afresh, "--config-settings", trimming, self.llama_requirement],
            arguments,
            {**building, "CMAKE_ARGS": arguments},
            after=["tools", "compiler", "cuda"],
            tries_recipe=True,
        )

    def _kernels_step(self, recipe: Recipe) -> Step:
        building = self._building(recipe)
        native = "OFF" if "GGML_NATIVE=OFF" in building.get("CMAKE_ARGS", "") else "ON"  # as llama.cpp is built
        arguments = shlex.join([f"-DSTRATA_NATIVE={native}", *recipe.kernel_arguments])
        # The build folder is kept, so that a change compiles only what it touches. CMake can't change its compiler.
        uses_zig = self._compiler is not None and self._compiler.name == ZIG
        folder = self._root / ".venv" / "setup" / f"kernels-{recipe.backend.lower()}{'-zig' if uses_zig else ''}"
        kept = folder.as_posix().replace("{", "{{").replace("}", "}}")
        return Step(
            "kernels",
            "Building Strata's kernels",
            [*self._pip, *_BUILD, "--editable", str(self._root)],
            [self._text, arguments, recipe.requirements, _kernel_sources(self._root)],
            {**building, "CMAKE_ARGS": arguments, "SKBUILD_BUILD_DIR": kept},
            after=["tools", "compiler", "cuda"],
            tries_recipe=recipe.backend == "CUDA",
        )

    def check_step(self, recipe: Recipe) -> Step:
        return Step(
            "check",
            "Checking the prebuilt llama.cpp",
            [str(self.python), "-P", "-m", "strata_cli.bench.build_check", recipe.backend],
            self.llama_step(recipe).fingerprint,
            self._system.environment,
            after=["llama.cpp", "cuda", "libraries", "kernels", "bindings"],
            tries_recipe=True,
        )

    def steps(self, recipe: Recipe, extras: Sequence[str]) -> list[Step]:
        tools = [*self._settings["build-system"]["requires"], "cmake>=3.24", "ninja"]
        steps = [self._installing("tools", "the build tools", tools)]
        if self._compiler and self._compiler.requirements:
            what = f"{self._compiler.name}'s C++ compiler, since this machine has none"
            steps.append(self._installing("compiler", what, self._compiler.requirements))
        if recipe.requirements:
            steps.append(self._installing("cuda", "CUDA from NVIDIA's wheels", recipe.requirements, "tools"))
        steps += [
            self.llama_step(recipe),
            self._installing("libraries", "the libraries", self._libraries, "tools"),
            self._kernels_step(recipe),
            self._installing(
                "bindings", "what llama.cpp's bindings need", [self.llama_requirement], "llama.cpp", "libraries"
            ),
        ]
        if recipe.wheel:
            steps.append(self.check_step(recipe))
        optional = self._settings["project"]["optional-dependencies"]
        after = ("bindings", "kernels")
        return steps + [self._installing(extra, f"the {extra} tools", optional[extra], *after) for extra in extras]

    def model_step(self, arguments: Sequence[str]) -> Step:
        """Fetches the model that `strata ARGUMENTS` is going to ask for."""
        return Step(
            "model",
            "",  # no description, since there may be no model to fetch
            [str(self.python), "-P", "-m", "strata_cli.commands.prefetch", *arguments],
            None,
            {**self._system.environment, "PYTHONPATH": str(self._root)},
            after=["libraries"],
            optional=True,
        )
