"""Strata's calls to CUDA's driver, and the code that it hands it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import gpu_scenes
from tests.support.gpu_scenes import on_gpu, play_unchecked
from tests.support.native import KERNELS, call, needs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="they are built for Linux")]


def test_the_declared_calls_match_nvidias_header(tmp_path):
    call(needs("nvcc"), "-std=c++17", "-I", KERNELS, "-c", KERNELS / "tests/cuda/api_check.cpp", "-o", tmp_path / "o")


def test_ggmls_stream_is_found_beside_a_known_string_and_never_guessed(tmp_path):
    call("c++", "-std=c++17", "-I", KERNELS, KERNELS / "tests/cuda/stream_check.cpp", "-o", tmp_path / "check")
    assert call(tmp_path / "check").count("unknown C++ library") == 3


@pytest.mark.parametrize(("fault", "loaded"), [("", "machine code"), ("cubin", "PTX")])
def test_a_card_gets_its_generations_machine_code_or_else_ptx(counting_gpu, shaped, monkeypatch, fault, loaded):
    monkeypatch.setenv("STUB_CUDA_FAULT", fault)
    monkeypatch.setenv("STUB_CUDA_TRACE", "1")
    found = play_unchecked(gpu_scenes.steps, on_gpu(shaped[4], 3, pcie_frac=0.3), (1,))
    trace = next(Path(os.environ["STUB_CUDA_REPORTS"]).glob("*.trace")).read_text()
    assert re.findall(r"^load (.*)", trace, re.MULTILINE) == [loaded] and found.totals["strata_launches"] > 0


def test_a_build_without_the_nvrtc_that_it_asks_for_says_how_to_get_it(tmp_path):
    command = [sys.executable, KERNELS / "cuda/compile.py", tmp_path / "images.cpp", "--nvrtc=99.1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and 'pip install "cuda-toolkit[nvrtc]==99.1.*"' in result.stderr
    assert "Traceback" not in result.stderr and not any(tmp_path.iterdir())
