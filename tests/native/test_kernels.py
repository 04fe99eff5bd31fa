"""Builds and runs the C++ tests in kernels/tests, and builds the library for other targets."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.program import ROOT

KERNELS = ROOT / "kernels"
CMAKE = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C++ tests are built for Linux")


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return program


@pytest.fixture
def build(pytestconfig):
    """Into pytest's cache, so that a second run compiles only what has changed."""

    def make(name, target, *options):
        folder = pytestconfig.cache.mkdir(f"kernels-{name}")
        call(CMAKE, "-S", KERNELS, "-B", folder, "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *options)
        call(CMAKE, "--build", folder, "--target", target, "--parallel", min(os.cpu_count(), 8))
        return folder

    return make


def run_tests(folder, part):
    from strata_cli.llama.library import llama

    # Address randomization as wide as newer kernels use is more than older sanitizers can take.
    output = call("setarch", "-R", folder / "tests" / "kernel_tests", llama._base_path / "libggml.so", part)
    assert int(re.search(r"(\d+) checks hold, 0 do not", output)[1]) > 500


def sanitized(build, sanitizers):
    options = ("-DSTRATA_TESTS=ON", f"-DSTRATA_SANITIZE={sanitizers}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    return build(sanitizers.replace(",", "-"), "kernel_tests", *options)


@pytest.mark.parametrize("part", ["kernels", "tiers"])
def test_against_the_float_reference_as_released(build, part):
    run_tests(build("release", "kernel_tests", "-DSTRATA_TESTS=ON"), part)


@pytest.mark.parametrize("part", ["kernels", "tiers"])
def test_clean_under_address_and_undefined_behaviour_sanitizers(build, part):
    run_tests(sanitized(build, "address,undefined"), part)


def test_swaps_and_disk_reads_race_compute_cleanly_under_thread_sanitizer(build):
    run_tests(sanitized(build, "thread"), "tiers")


def test_declared_interface_matches_the_real_headers(llama_source):
    includes = [f"-I{path}" for path in (KERNELS, llama_source / "ggml/include", llama_source / "ggml/src")]
    assert not call("c++", "-std=c++17", "-fsyntax-only", *includes, KERNELS / "tests/abi_test.cpp")


def test_compiles_for_windows_with_no_runtime_of_mingws(build):
    compiler = needs("x86_64-w64-mingw32-g++-posix")
    options = ("-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", f"-DCMAKE_CXX_COMPILER={compiler}")
    listing = call(
        "x86_64-w64-mingw32-objdump", "-p", build("windows", "strata_kernels", *options) / "strata_kernels.dll"
    )
    assert "ggml_backend_init" in listing
    assert set(re.findall(r"DLL Name: (\S+)", listing)) <= {"KERNEL32.dll", "msvcrt.dll"}


def test_compiles_for_arm(build):
    compiler = needs("aarch64-linux-gnu-g++")
    options = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={compiler}")
    assert "ggml_backend_init" in call(
        "aarch64-linux-gnu-nm", "-D", build("arm", "strata_kernels", *options) / "strata_kernels.so"
    )


def test_compiles_for_every_cuda_generation_and_refuses_without_a_card(build, tiny):
    needs("nvcc")
    folder = build("cuda", "strata_kernels", "-DSTRATA_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=75;80;86;89;90;100;120")
    script = f"""
import ctypes, pathlib
from strata_cli.llama import kernels, library
from strata_cli.packs.header import read_header
kernels.find_library = lambda: pathlib.Path({str(folder / "strata_kernels.so")!r})
loaded = kernels.Kernels(library.Library())
tensor = next(tensor for tensor in read_header(pathlib.Path({str(tiny)!r})).tensors if "exps" in tensor.name)
for role in range(3):
    loaded.describe_experts(0, role, {str(tiny)!r}, 0, tensor, 1)
loaded.assign_layer(0, 0, 2**20, [0] * 8)
print(loaded.open_gpu_tier(1))
"""
    assert "CUDA failed to select the GPU" in call(
        sys.executable, "-c", script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


def test_the_gpu_check_passes_on_the_host(tmp_path):
    from strata_cli.llama.library import llama

    includes = (f"-I{KERNELS}/tests/cuda_shim", f"-I{KERNELS}")
    sources = (KERNELS / name for name in ("cuda/check.cu", "tiers/slot_table.cpp", "ggml/host.cpp"))
    options = ("-std=c++17", "-O2", "-fno-strict-aliasing", "-pthread", "-x", "c++")
    call("c++", *options, *includes, *sources, "-ldl", "-o", tmp_path / "check")
    output = call(tmp_path / "check", 2, env=os.environ | {"LD_PRELOAD": str(llama._base_path / "libggml.so")})
    assert output.count(" ok\n") == 26 and "IQ1_M" in output


def test_the_gpu_check_builds_as_documented_and_refuses_without_a_card(tmp_path):
    line = re.search(rf"^{needs('nvcc')} .*", (ROOT / "docs/gpu.md").read_text(encoding="utf-8"), re.MULTILINE)[0]
    command = line.partition(" -o ")[0].replace("-arch=native", "-arch=sm_75").split()
    call(*command, "-o", tmp_path / "check", cwd=ROOT)
    without_card = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([tmp_path / "check"], capture_output=True, text=True, env=without_card, check=False)
    assert result.returncode == 2 and "CUDA failed to select the GPU" in result.stderr
