"""Looking for a prebuilt llama.cpp with the real pip, and the check of one that was found."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from strata_cli.installer.hardware import SetupError
from strata_cli.installer.wheels import WheelSource, available_kinds, find_wheel_source
from tests.platforms.wheels import package_folder, served
from tests.support.systems import system

pytestmark = pytest.mark.slow
PYTHON = Path(sys.executable)


@pytest.fixture
def machine(tmp_path):
    """Makes one whose pip has no settings but those that are given."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    return lambda **given: replace(system(tmp_path), environment=plain | {"PIP_CONFIG_FILE": os.devnull} | given)


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_NO_INDEX"])
def test_pips_own_sources_keep_the_set_up_from_the_makers_index(machine, variable):
    assert find_wheel_source(machine(**{variable: "1"}), PYTHON) == WheelSource(None)


def test_the_setting_names_an_address_or_a_folder(machine, tmp_path):
    assert find_wheel_source(machine(), PYTHON).index.startswith("https://")
    named = machine(PIP_NO_INDEX="1", STRATA_WHEELS=" http://127.0.0.1:9/whl/")
    assert find_wheel_source(named, PYTHON).index == "http://127.0.0.1:9/whl"
    assert find_wheel_source(machine(STRATA_WHEELS=str(tmp_path)), PYTHON).index == tmp_path.as_uri()
    with pytest.raises(SetupError, match="STRATA_WHEELS can't be"):
        find_wheel_source(machine(STRATA_WHEELS=str(tmp_path / "absent")), PYTHON)


def test_only_a_wheel_of_this_version_for_this_machine_counts(machine, tmp_path):
    index = tmp_path / "my wheels"
    files = {
        "cpu": ["0.3.38-py3-none-any.whl", "0.3.39-py3-none-any.whl"],
        "vulkan": ["0.3.3-py3-none-any.whl", "0.3.380-py3-none-any.whl", "0.3.38.tar.gz"],
        "metal": ["0.3.38-py3-none-aix_ppc64.whl"],
    }
    for kind, endings in files.items():
        for ending in endings:
            (package_folder(index, kind) / f"llama_cpp_python-{ending}").touch()

    def found(address):
        asked = "llama-cpp-python==0.3.38", [*files, "cu130"], tmp_path / "log"
        return available_kinds(machine(), PYTHON, WheelSource(address), *asked)

    with served(index) as address:
        assert found(address) == {"cpu"}
    assert found(address) == set()
    assert found(index.as_uri()) == {"cpu"}


def check(backend, tmp_path, sabotage=""):
    """`sabotage` is run in each process, as if llama.cpp had been built otherwise."""
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    command = [sys.executable, "-m", "strata_cli.bench.build_check", backend]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_the_check_passes_the_installed_build_but_not_for_a_backend_that_it_lacks(tmp_path):
    assert check("CPU", tmp_path).returncode == 0
    refused = check("ROCm", tmp_path)
    assert refused.returncode == 1 and refused.stderr.startswith("It finds no ROCm device.")


def test_the_check_fails_a_build_whose_log_is_worded_otherwise(tmp_path):
    reworded = """
import llama_cpp.llama_cpp as bindings
set_log, kept = bindings.llama_log_set, []
def set_reworded_log(callback, data):
    reword = lambda level, text, data: callback(level, text.replace(b"compute buffer size", b"scratch"), data)
    kept.append(bindings.llama_log_callback(reword))
    set_log(kept[-1], data)
bindings.llama_log_set = set_reworded_log
"""
    refused = check("CPU", tmp_path, reworded)
    assert refused.returncode == 1 and re.search("log.*compute", refused.stderr)
