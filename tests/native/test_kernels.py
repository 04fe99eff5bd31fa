"""Builds and runs the C++ tests in kernels/tests, and builds the library for other targets."""

import os
import platform
import re
import sys
from functools import partial

import pytest

from tests.support import native
from tests.support.native import KERNELS, call, needs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="they are built for Linux")]

_SANITIZED = ("-DSTRATA_NATIVE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
_BUILDS = {
    "release": ("-DSTRATA_NATIVE=ON",),
    "address-undefined": ("-DSTRATA_SANITIZE=address,undefined", *_SANITIZED),
    "thread": ("-DSTRATA_SANITIZE=thread", *_SANITIZED),
    "emulated-vnni": (
        f"-DCMAKE_CXX_FLAGS=-include {KERNELS / 'tests/emulated_vnni.h'}",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ),
}
_RACE_BUILDS = ["release", "address-undefined", "thread"]


@pytest.fixture
def build(pytestconfig):
    return partial(native.build, pytestconfig)


def run_tests(build, kind, program, argument):
    from strata_cli.llama.library import llama

    folder = build(kind, program, "-DSTRATA_TESTS=ON", *_BUILDS[kind])
    # Address randomization as wide as newer kernels use is more than older sanitizers can take.
    output = call("setarch", "-R", folder / "tests" / program, llama._base_path / "libggml.so", argument)
    assert int(re.search(r"(\d+) checks hold, 0 do not", output)[1]) > 500
    return output


@pytest.mark.parametrize("kind", ["release", "address-undefined"])
def test_the_kernels_match_the_float_reference(build, kind):
    run_tests(build, kind, "kernel_tests", "kernels")


def test_the_avx_vnni_kernels_match_it_with_their_instruction_emulated(build):
    if platform.machine() != "x86_64":
        pytest.skip("they are for x86")
    assert "Testing AVX-VNNI" in run_tests(build, "emulated-vnni", "kernel_tests", "kernels")


@pytest.mark.parametrize("kind", _RACE_BUILDS)
def test_the_disk_tier_gives_each_route_its_own_expert(build, kind):
    run_tests(build, kind, "kernel_tests", "tiers")


@pytest.mark.parametrize("kind", _RACE_BUILDS)
def test_the_gpu_engine_gives_each_route_its_own_expert_while_swaps_race_compute(build, kind, tmp_path):
    run_tests(build, kind, "gpu_tests", tmp_path)


def compiles(llama_source, source, *folders):
    includes = [f"-I{path}" for path in (KERNELS, llama_source / "ggml/include", llama_source / "ggml/src", *folders)]
    return not call("c++", "-std=c++17", "-fsyntax-only", *includes, KERNELS / "tests" / source)


def test_declared_interface_matches_the_real_headers(llama_source):
    assert compiles(llama_source, "abi_test.cpp")


def test_the_gpu_engine_finds_ggmls_stream_and_tables_where_they_are(llama_source, tmp_path):
    source = (llama_source / "ggml/src/ggml-cuda/common.cuh").read_text(encoding="utf-8")
    limit = re.search(r"^#define GGML_CUDA_MAX_STREAMS .*", source, re.MULTILINE)[0]
    start, rest = re.search(
        r"^(struct ggml_backend_cuda_context \{.*? streams\[.*?;)(.*?)^\};", source, re.M | re.S
    ).groups()
    assert "virtual" not in rest and "return stream(device, curr_stream_no);" in rest
    (tmp_path / "cuda_context.h").write_text(f"{limit}\n{start}\n}};\n")
    assert compiles(llama_source, "gpu/abi_check.cpp", tmp_path)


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


def test_compiles_for_every_cuda_generation_and_loads_without_a_card(build):
    needs("nvcc")
    folder = build("cuda", "strata_kernels", "-DSTRATA_NATIVE=ON", "-DSTRATA_CUDA=ON")
    script = f"""
import pathlib
from strata_cli.llama import kernels, library
kernels.find_library = lambda: pathlib.Path({str(folder / "strata_kernels.so")!r})
print("Loaded:", kernels.Kernels(library.Library()).description)
"""
    assert "Loaded: " in call(sys.executable, "-c", script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "make_cuda_driver" in call("nm", "--undefined-only", next(folder.rglob("device_hooks.cpp.o")))
    assert {"7", "8", "9", "10", "12"} <= set(
        re.findall(r"generation == (\d+)", (folder / "cuda_images.cpp").read_text())
    )
