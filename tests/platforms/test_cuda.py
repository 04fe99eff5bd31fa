"""The set-up for an NVIDIA card with no CUDA Toolkit, from NVIDIA's wheels. The card is the stand-in for CUDA."""

import json
import os
import re
import shutil
import sys

import pytest

from strata_cli.installer.cuda import Driver, source_plan
from strata_cli.installer.hardware import System
from tests.platforms.tools import bare_path, copy_project
from tests.platforms.wheels import build_tools, linux_index, package_folder, served, unpack_source
from tests.platforms.windows_wheel import C_COMPILER
from tests.platforms.wine import Wine, windows_path
from tests.support.cuda_users import start_llama_cpp
from tests.support.native import KERNELS, build_stand_in, call
from tests.support.program import ROOT, write_program
from tests.support.tiny import CHAIN

pytestmark = pytest.mark.timeout(3600)

NVIDIA_SMI = """
import sys
answers = {"-L": "GPU 0: NVIDIA Stand-in", "--query-gpu=compute_cap": "8.9", "": "| CUDA Version: 13.0 |"}
print(answers["".join(sys.argv[1:2])])
"""
# Runs in the new .venv, and prints a reply and the counters of the GPU engine.
SERVE = """
import json, sys
from tests.support.program import serving
flags = ("--expert-engine", "strata", "--expert-cache", 1, "--max-context", 512, "--threads", 1)
with serving(sys.argv[1], *flags) as server:
    reply = server.ok("/v1/completions", prompt=sys.argv[2], max_tokens=12)
    print(json.dumps([reply["choices"][0]["text"], server.engine_status()["tiers"]]))
"""
# The start of the bindings' package, with their own way of loading a library.
BINDINGS = """
from pathlib import Path
from llama_cpp._ctypes_extensions import load_shared_library
release = load_shared_library("llama", Path(__file__).parent).release()
"""
USES_CUBLAS = """
int cublasGetProperty(int, int*);
__declspec(dllexport) int release(void) { int major = 0; cublasGetProperty(0, &major); return major; }
"""


def install(folder, *requirements):
    if not (folder / "installed").exists():
        call(sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder, *requirements)
        (folder / "installed").touch()
    return folder


@pytest.fixture(scope="module")
def toolkit(workshop):
    """The plan for a build of llama.cpp from wheels, and the folder that those are installed in."""
    folder = workshop("cuda") / "site packages"
    plan = source_plan(System.current(), Driver((13, 0), ((8, 9),)), folder)
    return plan, install(folder, *plan.requirements)


@pytest.fixture(scope="module")
def stand_in(pytestconfig, llama_source):
    return build_stand_in(pytestconfig, llama_source)


@pytest.fixture(scope="module")
def project(workshop):
    """Its .venv is kept from the last run, but has forgotten its steps and the compiled GPU kernels."""
    folder = copy_project(workshop("cuda") / "strata")
    for images in folder.glob(".venv/setup/kernels-*/cuda_images.cpp"):
        images.unlink()
    return folder


def test_with_no_compiler_at_all_our_kernels_are_built_and_serve(project, stand_in, workshop, tiny, home, tmp_path):
    """llama.cpp is the CPU's wheel, to which the stand-in adds ggml's CUDA backend. g++ built those, and Zig ours."""
    wheel = next(package_folder(linux_index(workshop("bare")), "cpu").glob("*.whl"))
    shutil.copy(wheel, package_folder(tmp_path / "index", "cu130"))
    write_program(tmp_path / "bin/nvidia-smi", NVIDIA_SMI)
    variables = {name: value for name, value in os.environ.items() if not re.match("CC$|CXX$|CMAKE_ARGS|CUDA", name)}
    variables |= {
        "PATH": bare_path(tmp_path / "bin"),
        "STRATA_GPU": "cuda",
        "GGML_BACKEND_PATH": str(stand_in / "ggml-cuda.so"),
    }
    variables |= {"STUB_CUDA_COMPUTE": "1", "STUB_CUDA_MORE_PATIENCE": "60"}

    with served(tmp_path / "index") as index:
        call(project / "setup.sh", "--version", env=variables | {"STRATA_WHEELS": index})
    log = (project / ".venv/setup/kernels.log").read_text()
    assert "Compiled the kernels for CUDA with NVRTC 13.0" in log and "kernels-cuda-zig" in log

    reply, counters = json.loads(
        call(project / ".venv/bin/python", "-c", SERVE, tiny, CHAIN[:40], cwd=project, env=variables)
    )
    assert reply == (CHAIN * 2)[40:52]
    assert min(counters[name] for name in ("gpu_hits", "gpu_replays", "gpu_staged_blocks")) > 0, counters


def test_llama_cpp_finds_the_real_runtime_and_cublas_in_the_wheels(toolkit, tmp_path):
    _, folder = toolkit
    needed = [folder / f"nvidia/cu13/lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    started = start_llama_cpp(tmp_path, needed, folder)
    assert all(path.name in started.stdout for path in needed), started.stderr


@pytest.mark.parametrize("release", ["11.8.0", "12.5.1", "13.2.1"])
def test_another_release_compiles_the_kernels_and_declares_the_same_calls(workshop, tmp_path, release):
    folder = install(workshop("cuda") / release, f"cuda-toolkit[cudart,nvrtc]=={release}")
    command = (sys.executable, KERNELS / "cuda/compile.py", tmp_path / "images.cpp", f"--nvrtc={release[:4]}")
    call(*command, env=os.environ | {"PYTHONPATH": str(folder)})
    generations = range(7, 13) if release.startswith("13") else range(5, 10)
    assert re.findall(r"generation == (\d+)", (tmp_path / "images.cpp").read_text()) == list(map(str, generations))
    headers = next(folder.glob("nvidia/*/include/cuda.h")).parent
    call("c++", "-std=c++17", "-fsyntax-only", "-I", KERNELS, "-isystem", headers, KERNELS / "tests/cuda/api_check.cpp")


def test_llama_cpp_configures_and_compiles_with_nvcc_from_the_wheels(toolkit, stand_in, workshop, tmp_path):
    """Only one of its files is compiled. The stand-in is the driver that it would be linked to."""
    plan, folder = toolkit
    tools, build = build_tools(workshop("bare")), tmp_path / "build"
    source = unpack_source(tmp_path / "source", tools) / "vendor/llama.cpp"
    variables = tools | plan.environment | {"LD_LIBRARY_PATH": str(stand_in)}
    options = ("-GNinja", "-DCMAKE_CUDA_ARCHITECTURES=89", "-DLLAMA_BUILD_COMMON=OFF", *plan.llama_arguments)
    call("cmake", "-S", source, "-B", build, *options, env=variables)
    commands = call("ninja", "-C", build, "-t", "commands", "ggml-cuda", env=variables)
    parts = ("bin/nvcc", "lib/libcudart.so.13", "lib/libcublas.so.13", "lib/libcublasLt.so.13")
    assert all(str(folder / "nvidia/cu13" / part) in commands for part in parts) and "/usr/local/cuda" not in commands
    call("ninja", "-C", build, "ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir/scale.cu.o", env=variables)


@pytest.fixture(scope="module")
def windows(workshop):
    """Runs Windows' Python, with NVIDIA's wheels for Windows and the given folders on its path."""
    wheels = ("--platform", "win_amd64", "--only-binary", ":all:", "cuda-toolkit[cudart,cublas,nvrtc]==13.0.2")
    packages = install(workshop("cuda") / "windows", *wheels, "typing-extensions")
    with Wine(workshop("cuda-wine")).running() as wine:

        def run(*arguments, folders=()):
            path = ";".join(map(windows_path, (packages, *folders)))
            result = wine.run(wine.python / "python.exe", *arguments, variables={"PYTHONPATH": path})
            assert result.returncode == 0, result.stderr
            return result.stdout

        yield run


def test_on_windows_the_kernels_compile_with_no_visual_cpp(windows, tmp_path):
    said = windows(windows_path(KERNELS / "cuda/compile.py"), windows_path(tmp_path / "images.cpp"), "--nvrtc=13.0")
    assert "with NVRTC 13.0" in said
    sources = (*KERNELS.glob("cuda/*.cpp"), tmp_path / "images.cpp")
    library = tmp_path / "driver.dll"
    call("x86_64-w64-mingw32-g++-posix", "-std=c++17", "-shared", "-I", KERNELS, *sources, "-o", library)


def test_on_windows_llama_cpp_finds_cublas_in_the_wheels(windows, workshop, tmp_path):
    from strata_cli.llama.library import llama

    (package := tmp_path / "llama_cpp").mkdir()
    shutil.copy(llama._base_path.parent / "_ctypes_extensions.py", package)
    (package / "__init__.py").write_text(BINDINGS)
    cublas = next((workshop("cuda") / "windows").rglob("cublas64_13.dll"))
    call(C_COMPILER, "-shared", "-o", package / "llama.dll", "-x", "c", "-", "-x", "none", cublas, input=USES_CUBLAS)
    script = "from strata_cli.llama.bindings import import_bindings; print(import_bindings().release)"
    assert windows("-c", script, folders=(tmp_path, ROOT)).strip() == "13"
