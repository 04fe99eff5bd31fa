"""Loading a llama.cpp that needs CUDA's libraries."""

import sys

import pytest

from tests.support.cuda_users import start_llama_cpp, write_library
from tests.support.program import fails

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the libraries are built for Linux")


def test_cudas_libraries_come_from_the_system_or_else_from_nvidias_wheels_or_are_named(tmp_path):
    wheels, folder = tmp_path / "site/nvidia", tmp_path / "llama"
    light = write_library(wheels / "cublas/lib/libcublasLt.so.99")
    needed = [
        write_library(wheels / "cublas/lib/libcublas.so.99", light),
        write_library(wheels / "cuda_runtime/lib/libcudart.so.99"),
    ]
    mapped = start_llama_cpp(folder, needed, wheels.parent).stdout
    assert all(str(path) in mapped for path in (light, *needed))

    own = [write_library(tmp_path / "system" / path.name) for path in needed]
    mapped = start_llama_cpp(folder, needed, wheels.parent, LD_LIBRARY_PATH=str(tmp_path / "system")).stdout
    assert all(str(path) in mapped for path in own) and str(wheels) not in mapped

    refusal = start_llama_cpp(folder, needed, tmp_path / "empty").stderr.rpartition("EngineError: ")[2]
    assert "libcublas.so.99" in refusal and "run the set-up again" in refusal


def test_a_library_that_is_missing_gets_the_same_advice(home, tiny, tmp_path):
    assert "run the set-up again" in fails("chat", tiny, "-p", "Hi", env={"LLAMA_CPP_LIB_PATH": str(tmp_path)})
