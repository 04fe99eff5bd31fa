import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from strata_cli.installer import runner
from strata_cli.installer.hardware import SetupError, System, choose_accelerator, find_compiler
from strata_cli.installer.steps import plan_steps
from tests.support.program import ROOT

NVIDIA = {"nvidia-smi": "GPU 0: GeForce"}


def system(tmp_path, name="Linux", programs=(), outputs=None, **environment):
    def output_of(command):
        return next((text for program, text in (outputs or {}).items() if command[0].endswith(program)), "")

    return System(
        name,
        "x86_64",
        environment,
        lambda program: f"/bin/{program}" if program in programs else None,
        output_of,
        tmp_path,
    )


@pytest.mark.parametrize(
    ("name", "programs", "outputs", "environment", "expected", "notice"),
    [
        ("Linux", ["nvcc"], {}, {}, "CPU", ""),
        ("Linux", ["nvcc"], NVIDIA, {}, "CUDA", ""),
        ("Linux", ["nvcc"], NVIDIA, {"STRATA_GPU": "None"}, "CPU", ""),
        ("Linux", [], NVIDIA, {}, "CPU", "CUDA Toolkit"),
        ("Linux", ["glslc"], NVIDIA, {}, "Vulkan", ""),
        ("Windows", ["nvcc"], NVIDIA, {}, "CUDA", ""),
        ("Windows", [], {"powershell": "AMD Radeon RX 7800"}, {"VULKAN_SDK": "C:\\Vulkan"}, "Vulkan", ""),
        ("Windows", [], {"powershell": "Intel(R) Arc(TM) B580"}, {}, "CPU", "Vulkan SDK"),
        ("Windows", [], {"powershell": "Intel(R) UHD Graphics"}, {}, "CPU", ""),
        ("Darwin", [], {}, {}, "Metal", ""),
    ],
)
def test_builds_for_the_card_whose_toolkit_is_there(tmp_path, name, programs, outputs, environment, expected, notice):
    choice = choose_accelerator(system(tmp_path, name, programs, outputs, **environment))
    assert choice.name == expected and notice in choice.notice and bool(choice.notice) == bool(notice)


def test_finds_an_amd_card_and_a_cuda_toolkit_that_is_not_on_the_path(tmp_path):
    for path, text in {"sys/class/drm/card0/device/vendor": "0x1002\n", "usr/local/cuda/bin/nvcc": ""}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert "(AMD)" in choose_accelerator(system(tmp_path)).notice
    assert choose_accelerator(system(tmp_path, outputs=NVIDIA)).cuda_compiler == str(
        tmp_path / "usr/local/cuda/bin/nvcc"
    )


@pytest.mark.parametrize(
    ("name", "programs", "fix"),
    [("Linux", ["dnf"], "dnf install"), ("Darwin", ["xcode-select"], "--install"), ("Windows", [], "winget install")],
)
def test_a_missing_compiler_names_the_fix(tmp_path, name, programs, fix):
    with pytest.raises(SetupError, match=fix):
        find_compiler(system(tmp_path, name, programs))


def test_windows_with_visual_cpp_or_mingw_and_cuda(tmp_path):
    assert find_compiler(system(tmp_path, "Windows", outputs={"vswhere.exe": "C:\\VS"})).name == "Visual C++"
    windows = system(tmp_path, "Windows", ["g++", "nvcc"], NVIDIA)
    llama, project = plan_steps(ROOT, windows, find_compiler(windows), choose_accelerator(windows), [])
    assert llama.command[0].replace("\\", "/").endswith(".venv/Scripts/python.exe")
    assert {"--no-cache-dir", "--force-reinstall", "llama-cpp-python==0.3.38"} <= set(llama.command)
    assert {"-DGGML_RPC=ON", "-DGGML_CUDA=ON"} <= set(llama.environment["CMAKE_ARGS"].split())
    assert (llama.environment["CMAKE_GENERATOR"], project.environment["CMAKE_ARGS"]) == ("Ninja", "-DSTRATA_CUDA=ON")


def test_each_step_runs_again_only_when_what_it_depends_on_changes(tmp_path, monkeypatch):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "kernels").mkdir()
    ran, linux = [], system(tmp_path, programs=["nvcc"], outputs={"c++": "g++ 12"})
    monkeypatch.setattr(runner, "_run", lambda step, _: ran.append(step.name))

    def steps_run(on=linux, extras=()):
        ran.clear()
        runner.install(tmp_path, on, extras)
        return ran

    assert steps_run() == ["llama.cpp", "strata"] and steps_run() == []
    assert steps_run(extras=["test"]) == ["test"]
    (tmp_path / "kernels/new.cpp").write_text("int x;")
    assert steps_run() == ["strata"]
    assert steps_run(system(tmp_path, programs=["nvcc"], outputs={"c++": "g++ 12", **NVIDIA})) == [
        "llama.cpp",
        "strata",
    ]


def test_a_failed_step_shows_its_last_lines_and_progress(tmp_path, capsys):
    step = plan_steps(ROOT, system(tmp_path), None, choose_accelerator(system(tmp_path)), [])[0]
    step = replace(
        step,
        command=[sys.executable, "-c", "print('  [3/4] cc'); exit('no such header')"],
        environment=System.current().environment,
    )
    with pytest.raises(SetupError, match=r"no such header(.|\n)*step\.log"):
        runner._run(step, tmp_path / "step.log")
    assert "75%" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it is a shell script")
def test_without_python_the_script_names_the_fix(tmp_path):
    shutil.copy(ROOT / "setup.sh", tmp_path)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    result = subprocess.run(
        [tmp_path / "setup.sh"], env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "Python 3.11 or later" in result.stderr


def test_both_scripts_start_the_same_file():
    batch = (ROOT / "START-HERE.bat").read_bytes()
    assert rb"strata_cli\installer\start.py" in batch and batch.count(b"\n") == batch.count(b"\r\n")
    assert "strata_cli/installer/start.py" in (ROOT / "setup.sh").read_text()
