import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from strata_cli.installer import jobs, lean_pip, runner
from strata_cli.installer.hardware import SetupError, System, choose_accelerator, find_compiler
from strata_cli.installer.steps import Step, plan_steps
from tests.support.program import ROOT, is_gone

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
        ("Linux", [], {}, {"STRATA_GPU": "vulkan"}, "Vulkan", "spirv-headers"),
        ("Windows", ["nvcc"], NVIDIA, {}, "CUDA", ""),
        ("Windows", [], {"powershell": "Intel(R) Arc(TM) B580"}, {}, "CPU", "Vulkan SDK"),
        ("Windows", [], {"powershell": "Intel(R) UHD Graphics"}, {}, "CPU", ""),
        ("Darwin", [], {}, {}, "Metal", ""),
    ],
)
def test_builds_for_the_card_whose_toolkit_is_there(tmp_path, name, programs, outputs, environment, expected, notice):
    choice = choose_accelerator(system(tmp_path, name, programs, outputs, **environment))
    assert choice.name == expected and notice in choice.notice and bool(choice.notice) == bool(notice)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("Linux", ["usr/bin/glslc", "usr/include/vulkan/vulkan.h", "usr/include/spirv/unified1/spirv.hpp"]),
        ("Windows", ["sdk/Bin/glslc.exe", "sdk/Include/vulkan/vulkan.h", "sdk/Include/spirv-headers/spirv.hpp"]),
    ],
)
def test_vulkan_is_chosen_only_once_the_spirv_headers_are_there_too(tmp_path, name, files):
    outputs = {"powershell": "AMD Radeon RX 7800"}
    machine = system(tmp_path, name, outputs=outputs, VULKAN_SDK=str(tmp_path / "sdk"))
    for path in ["sys/class/drm/card0/device/vendor", *files]:
        before = choose_accelerator(machine)
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text("0x1002")
    assert before.name == "CPU" and "but not the SPIR-V headers, so" in before.notice
    assert (choose_accelerator(machine).name, choose_accelerator(machine).notice) == ("Vulkan", "")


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


def test_windows_builds_with_ninja_in_visual_studios_environment(tmp_path):
    outputs = {"vswhere.exe": "C:\\VS", "cmd": json.dumps({"PATH": "C:\\VS\\bin;C:\\Zoë"}), **NVIDIA}
    windows = system(tmp_path, "Windows", ["g++", "nvcc"], outputs, PATH="C:\\Zoë")
    gpu = choose_accelerator(windows)
    steps = {step.name: step for step in plan_steps(ROOT, windows, find_compiler(windows, gpu), gpu, [])}
    llama, kernels = steps["llama.cpp"], steps["kernels"]
    assert llama.command[0].replace("\\", "/").endswith(".venv/Scripts/python.exe")
    assert {"--no-cache-dir", "--force-reinstall", "llama-cpp-python==0.3.38"} <= set(llama.command)
    assert {"-DGGML_RPC=ON", "-DGGML_CUDA=ON"} <= set(llama.environment["CMAKE_ARGS"].split())
    assert kernels.environment["CMAKE_ARGS"] == "-DSTRATA_NATIVE=ON -DSTRATA_CUDA=ON"
    for step in (llama, kernels):
        found = [step.environment[name] for name in ("CMAKE_GENERATOR", "CXX", "PATH")]
        assert found == ["Ninja", "cl", "C:\\VS\\bin;C:\\Zoë"]


def test_mingw_will_do_but_not_for_cuda(tmp_path):
    windows = system(tmp_path, "Windows", ["g++", "nvcc"], NVIDIA)
    assert find_compiler(windows).environment["CXX"] == "g++"
    with pytest.raises(SetupError, match="CUDA on Windows needs Visual C"):
        find_compiler(windows, choose_accelerator(windows))


@pytest.mark.slow
def test_pip_does_not_unpack_paths_that_windows_cannot_hold(tmp_path):
    """The package's build backend reports what was unpacked."""
    files = {
        "pyproject.toml": 'build-system = {requires = [], build-backend = "probe", backend-path = ["."]}',
        "probe.py": "import glob; raise SystemExit(f'FOUND {glob.glob(\"vendor/*/*\")}')",
        "vendor/llama.cpp/src/llama.cpp": "",
        "vendor/llama.cpp/ui/apps/deep.svelte": "",
    }
    with tarfile.open(tmp_path / "probe-1.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"probe-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    pip = [sys.executable, lean_pip.__file__, "wheel", "--no-index", "--no-build-isolation", "probe-1.tar.gz"]
    result = subprocess.run(pip, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "FOUND ['vendor/llama.cpp/src']" in result.stdout + result.stderr


def test_each_step_runs_again_only_when_what_it_depends_on_changes(tmp_path, monkeypatch):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").touch()
    ran, linux = [], system(tmp_path, programs=["nvcc"], outputs={"c++": "g++ 12"})

    def run_steps(steps, records):
        for step in steps:
            ran.append(step.name)
            (records / f"{step.name}.done").write_text(step.fingerprint)

    monkeypatch.setattr(runner, "run_steps", run_steps)
    monkeypatch.setattr(runner, "_make_environment", lambda *_: None)

    def steps_run(on=linux, extras=()):
        ran.clear()
        runner.install(tmp_path, on, extras, () if extras else ["chat"])
        return ran

    assert steps_run() == ["tools", "llama.cpp", "libraries", "kernels", "bindings", "model"] and steps_run() == []
    assert steps_run(extras=["test"]) == ["test"]
    (tmp_path / "kernels/new.cpp").write_text("int x;")
    assert steps_run() == ["kernels"]
    portable = system(tmp_path, programs=["nvcc"], outputs={"c++": "g++ 12"}, CMAKE_ARGS="-DGGML_NATIVE=OFF")
    assert steps_run(portable) == ["llama.cpp", "kernels", "model"]
    with_card = system(tmp_path, programs=["nvcc"], outputs={"c++": "g++ 12", **NVIDIA})
    assert steps_run(with_card) == ["llama.cpp", "kernels", "model"]


@pytest.mark.parametrize(
    "files",
    [
        ["notes.txt"],
        ["pyvenv.cfg", "lib/python3.12/site-packages/torch-2.9.0.dist-info/RECORD"],
        ["conda-meta/history"],
    ],
)
def test_an_environment_of_the_users_is_left_as_it_is(tmp_path, files):
    for name in files:
        (tmp_path / ".venv" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / ".venv" / name).write_text("mine")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SetupError, match="was not made by this set-up"):
        runner.install(tmp_path, system(tmp_path), [])
    assert set(tmp_path.rglob("*")) == before


def script(folder, name, code, **options):
    """In the code, `tell(x)` makes a file with the process's number, and `hear(x)` waits for it."""
    start = (
        f"import os, time; os.chdir({str(folder)!r})\n"
        "def tell(name): open(name + '.new', 'w').write(str(os.getpid())); os.rename(name + '.new', name)\n"
        "def hear(name):\n    while not os.path.exists(name): time.sleep(0.01)\n"
    )
    return Step(name, name, [sys.executable, "-c", start + code], None, System.current().environment, **options)


def test_steps_overlap_keep_their_order_and_never_wait_for_the_download(tmp_path):
    steps = [
        script(tmp_path, "last", "assert os.path.exists('built')", after=["build"]),
        script(tmp_path, "build", "hear('downloading'); tell('built')"),
        script(tmp_path, "model", "tell('downloading'); hear('never')", optional=True),
        script(tmp_path, "offline", "exit(1)", optional=True),
    ]
    jobs.run_steps(steps, tmp_path)
    assert {path.stem for path in tmp_path.glob("*.done")} == {"build", "last"}
    assert is_gone(int((tmp_path / "downloading").read_text()))


def test_a_failed_step_shows_its_progress_and_last_lines_and_stops_the_others(tmp_path, capsys):
    steps = [
        script(tmp_path, "build", "hear('other'); print('  [3/4] cc'); exit('no such header')"),
        script(tmp_path, "other", "tell('other'); hear('never')"),
    ]
    with pytest.raises(SetupError, match=r"no such header(.|\n)*build\.log"):
        jobs.run_steps(steps, tmp_path)
    assert "build 75%" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.done")) and is_gone(int((tmp_path / "other").read_text()))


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
