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


def test_disk_reads_race_compute_cleanly_under_thread_sanitizer(build):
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
