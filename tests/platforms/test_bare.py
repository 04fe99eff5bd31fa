"""The set-up on Linux with no compiler on the PATH: with a wheel of llama.cpp, and with none to be had."""

import os
import re
import shutil
import subprocess

import pytest

from tests.platforms.tools import bare_path, copy_project
from tests.platforms.wheels import linux_index, served

pytestmark = pytest.mark.timeout(3600)
QUESTION = ("--temperature", "0", "--max-tokens", "24", "-p", "What is the capital of France?")


@pytest.fixture
def bare(tmp_path, smol):
    """Asks a question through ./setup.sh in a new checkout, with only Python and two plain tools on the PATH."""
    path = bare_path(tmp_path / "bin")
    project = copy_project(tmp_path / "my projects" / "strata")
    inherited = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "CMAKE_ARGS")}

    def ask(**variables):
        variables = inherited | {"PATH": path, "STRATA_GPU": "none"} | variables
        command = [project / "setup.sh", "chat", smol, *QUESTION]
        result = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0 and "Paris" in result.stdout, result.stderr
        assert re.search(r"Strata's backend \(AVX\S+ kernels", result.stderr), result.stderr
        return result.stderr

    yield ask
    shutil.rmtree(project)


def test_a_wheel_is_checked_used_and_kept(bare, workshop):
    with served(linux_index(workshop("bare"))) as index:
        said = bare(STRATA_WHEELS=index)
    assert "Zig's C++ compiler" in said and "Checking the prebuilt" in said and "Building llama.cpp" not in said
    assert not re.search("Installing|Building", bare())


def test_without_a_wheel_llama_cpp_is_built_with_zig(bare, tmp_path):
    with served(tmp_path / "bin") as index:
        said = bare(STRATA_WHEELS=index)
    assert "No prebuilt llama.cpp for CPU" in said and "Building llama.cpp for CPU" in said
