"""Strata on 64-bit Arm, under qemu. It shows right answers: not speed, Metal, or the weaker order of Arm's memory."""

import os
import re
import shutil
from functools import partial

import pytest

from tests.platforms import arm
from tests.platforms.tools import require_packages
from tests.support import native
from tests.support.native import call
from tests.support.program import ROOT

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def root(workshop):
    require_packages("qemu-user", "g++-aarch64-linux-gnu")
    return arm.unpack_system(workshop("arm"))


@pytest.fixture(scope="module")
def python(root):
    return arm.write_python(root)


@pytest.fixture(scope="module")
def packages(workshop, python):
    return arm.install_dependencies(workshop("arm"), python)


@pytest.fixture(scope="module")
def build(pytestconfig, root):
    return lambda target: native.build(pytestconfig, "arm", target, "-DSTRATA_TESTS=ON", *arm.CROSS_COMPILING)


@pytest.fixture(scope="module")
def strata(python, packages, build):
    """Runs the working tree's Strata, and returns its output."""
    installed = packages / "strata_cli"
    shutil.rmtree(installed, ignore_errors=True)
    shutil.copytree(ROOT / "strata_cli", installed)
    shutil.copy(build("strata_kernels") / "strata_kernels.so", installed / "llama")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return partial(call, python, "-P", "-m", "strata_cli", env=variables, input="")


@pytest.mark.parametrize(
    ("program", "argument"), [("kernel_tests", "kernels"), ("kernel_tests", "tiers"), ("gpu_tests", ".")]
)
def test_the_kernels_own_tests_pass(root, packages, build, program, argument, tmp_path):
    ggml = packages / "llama_cpp/lib/libggml.so"
    output = call(*arm.emulator(root), build(program) / "tests" / program, ggml, argument, cwd=tmp_path)
    assert int(re.search(r"(\d+) checks hold, 0 do not", output)[1]) > 500


def test_the_doctor_finds_ggml_and_the_kernels(strata):
    report = strata("doctor")
    assert all(words in report for words in ("NEON", "MATMUL_INT8", "ggml's dot products")), report


@pytest.mark.parametrize("model", ["smol", "granite"])
def test_a_real_model_answers(strata, model, request):
    question = "What is the capital of France?"
    options = ("--system", "Be brief.", "--temperature", 0, "--max-context", 256, "--max-tokens", 16)
    assert "Paris" in strata("chat", request.getfixturevalue(model), *options, "-p", question)
