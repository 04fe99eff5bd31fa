"""What the set-up would try on each kind of machine, and with which compiler."""

import json
import shlex

import pytest

from strata_cli.installer.compilers import find_compiler
from strata_cli.installer.hardware import SetupError
from strata_cli.installer.recipes import find_recipes
from strata_cli.installer.steps import Planner
from tests.support.program import ROOT
from tests.support.systems import COMPILER, nvidia, system

FOR_13_0 = "cu130 cu125 cu124 cu123 cu122 cu121"
RADEON = {"powershell": "AMD Radeon RX 7800"}
STUDIO = {"vswhere.exe": "C:\\VS", "vcvars64": json.dumps({"PATH": "C:\\VS\\bin;C:\\Zoë"})}


def rocm(version):
    return {"hipconfig --version": version, "--rocmpath": "/opt/rocm", "--hipclangpath": "/opt/rocm/llvm/bin"}


def ways(machine):
    """Those that can be tried: a wheel's kind, or a backend's name for a build from source."""
    return [recipe.wheel or recipe.backend for recipe in find_recipes(machine, machine.root) if not recipe.obstacle]


@pytest.mark.parametrize(
    ("name", "programs", "outputs", "environment", "expected"),
    [
        ("Linux", ["nvcc"], COMPILER, {}, "cpu CPU"),
        ("Linux", ["nvcc"], nvidia() | COMPILER, {"STRATA_GPU": "None"}, "cpu CPU"),
        ("Linux", ["nvcc"], COMPILER, {"STRATA_GPU": "cuda"}, "CUDA"),
        ("Linux", ["nvcc"], nvidia(card="12.0") | COMPILER, {"STRATA_GPU": "cuda"}, f"{FOR_13_0} CUDA CUDA"),
        ("Linux", [], nvidia("11.8") | COMPILER, {}, "cu118 vulkan cpu CPU"),
        ("Linux", [], {}, {"STRATA_GPU": "vulkan"}, "vulkan"),
        ("Linux", [], rocm("7.2.1") | COMPILER, {"STRATA_GPU": "HIP"}, "rocm72 ROCm"),
        ("Linux", [], rocm("6.4.0") | COMPILER, {"STRATA_GPU": "hip"}, "ROCm"),
        ("Windows", [], nvidia(), {}, "cu130 cu125 cu124 cu118 vulkan cpu CPU"),
        ("Windows", [], nvidia() | STUDIO, {}, "cu130 cu125 cu124 cu118 CUDA vulkan cpu CPU"),
        ("Windows", [], RADEON, {}, "vulkan cpu CPU"),
        ("Windows", [], RADEON | rocm("6.2.4"), {}, "vulkan cpu CPU"),
        ("Windows", [], RADEON | rocm("6.4.2"), {}, "hip-radeon vulkan cpu CPU"),
        ("Windows", [], RADEON | rocm("6.4.2") | STUDIO, {}, "hip-radeon ROCm vulkan cpu CPU"),
        ("Windows", [], {"powershell": "Intel(R) Arc(TM) B580"}, {}, "vulkan cpu CPU"),
        ("Windows", [], {"powershell": "Intel(R) UHD Graphics"}, {}, "cpu CPU"),
        ("Darwin", [], {}, {}, "metal Metal"),
    ],
)
def test_the_best_backend_comes_first_and_its_wheel_before_its_source(
    tmp_path, name, programs, outputs, environment, expected
):
    assert ways(system(tmp_path, name, programs, outputs, **environment)) == expected.split()


def test_finds_an_amd_card_and_a_cuda_toolkit_that_is_not_on_the_path(tmp_path):
    for path, text in {"sys/class/drm/card0/device/vendor": "0x1002\n", "usr/local/cuda/bin/nvcc": ""}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert ways(system(tmp_path)) == ["vulkan", "cpu", "CPU"]
    (recipe,) = find_recipes(system(tmp_path, outputs=COMPILER, STRATA_GPU="cuda"), tmp_path)
    assert recipe.environment["CUDACXX"] == str(tmp_path / "usr/local/cuda/bin/nvcc")


@pytest.mark.parametrize(("name", "programs", "lack"), [("Windows", ["g++"], "winget install"), ("Linux", [], "g++")])
def test_says_what_a_build_for_cuda_lacks(tmp_path, name, programs, lack):
    recipes = find_recipes(system(tmp_path, name, programs, nvidia(), STRATA_GPU="cuda"), tmp_path)
    assert "fastest" in recipes[-1].obstacle and lack in recipes[-1].obstacle


@pytest.mark.parametrize(
    ("name", "programs", "expected"), [("Linux", [], "Zig"), ("Windows", [], "Zig"), ("Windows", ["g++"], "MinGW")]
)
def test_zig_stands_in_for_a_missing_compiler(tmp_path, name, programs, expected):
    compiler = find_compiler(system(tmp_path, name, programs), tmp_path)
    assert (compiler.name, bool(compiler.requirements)) == (expected, expected == "Zig")


def test_a_mac_needs_apples_compiler(tmp_path):
    with pytest.raises(SetupError, match="xcode-select --install"):
        find_compiler(system(tmp_path, "Darwin"), tmp_path)


def test_windows_builds_with_ninja_in_visual_studios_environment(tmp_path):
    windows = system(tmp_path, "Windows", ["g++", "nvcc"], STUDIO, PATH="C:\\Zoë", STRATA_GPU="cuda")
    (recipe,) = find_recipes(windows, tmp_path)
    planner = Planner(ROOT, windows, find_compiler(windows, tmp_path))
    steps = {step.name: step for step in planner.steps(recipe, [])}
    llama, kernels = steps["llama.cpp"], steps["kernels"]
    assert llama.command[0].replace("\\", "/").endswith(".venv/Scripts/python.exe")
    assert {"--no-cache-dir", "--force-reinstall", "llama-cpp-python==0.3.38"} <= set(llama.command)
    assert {"-DGGML_RPC=ON", "-DGGML_CUDA=ON"} <= set(shlex.split(llama.environment["CMAKE_ARGS"]))
    assert {"-DSTRATA_NATIVE=ON", "-DSTRATA_CUDA=ON"} <= set(shlex.split(kernels.environment["CMAKE_ARGS"]))
    for step in (llama, kernels):
        assert (step.environment["CMAKE_GENERATOR"], step.environment["CXX"]) == ("Ninja", "cl")
        path = step.environment["PATH"]
        assert path.startswith("C:\\VS\\bin;C:\\Zoë") and path.endswith(str(planner.python.parent))
