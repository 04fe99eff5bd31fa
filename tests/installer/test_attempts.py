"""Which steps run, and what is said, as wheels come and go. The steps themselves are run in tests/platforms."""

import itertools
import os
import shutil

import pytest

from strata_cli.installer import attempts, runner, vulkan
from strata_cli.installer.compilers import site_packages
from strata_cli.installer.hardware import SetupError
from strata_cli.installer.jobs import StepError
from strata_cli.installer.wheels import WheelSource
from tests.support.program import ROOT
from tests.support.systems import COMPILER, nvidia, system

FIRST_STEPS = ["tools", "llama.cpp", "libraries", "kernels", "bindings"]


class Project:
    """A checkout whose steps only leave their records."""

    def __init__(self, root):
        self.root, self.kinds, self.failing, self.ran = root, set(), [], []
        self.failure, self._clock = None, itertools.count(1)
        shutil.copy(ROOT / "pyproject.toml", root)
        for path in ("kernels/old.cpp", ".venv/bin/python", ".venv/Scripts/python.exe", ".venv/setup/environment.done"):
            (root / path).parent.mkdir(parents=True)
            (root / path).touch()

    def run_steps(self, steps, records):
        for step in steps:
            self.ran.append(step)
            (records / f"{step.name}.done").unlink(missing_ok=True)
            if step.name in self.failing:
                self.failing.remove(step.name)
                (records / "log").write_text("It went wrong.")
                raise self.failure or StepError(step, records / "log")
            if step.name == "llama.cpp":
                listing = site_packages(self.root / ".venv") / "llama_cpp_python-0.dist-info/RECORD"
                listing.parent.mkdir(parents=True, exist_ok=True)
                listing.touch()
                os.utime(listing, (0, next(self._clock)))
            (records / f"{step.name}.done").write_text(step.fingerprint)

    def set_up(self, *arguments, name="Linux", outputs=COMPILER, extras=(), **environment):
        self.ran.clear()
        runner.install(self.root, system(self.root, name, (), outputs, **environment), extras, list(arguments))
        return [step.name for step in self.ran]

    def got(self):
        """For each llama.cpp that the last run tried, such as `Installing CUDA`."""
        descriptions = (step.description.partition(" (")[0].split() for step in self.ran if step.name == "llama.cpp")
        return [f"{words[0]} {words[-1]}" for words in descriptions]


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setattr(attempts, "run_steps", project.run_steps)
    monkeypatch.setattr(attempts, "find_wheel_source", lambda *_: WheelSource("http://127.0.0.1"))
    monkeypatch.setattr(attempts, "available_kinds", lambda *given: project.kinds & set(given[4]))
    monkeypatch.setattr(runner, "_make_environment", lambda *_: None)
    return project


def test_each_step_runs_again_only_when_what_it_depends_on_changes(project, capsys):
    assert project.set_up("chat") == [*FIRST_STEPS, "model"]
    assert "No prebuilt llama.cpp for CPU" in capsys.readouterr().err
    assert project.set_up("chat") == []
    assert project.set_up(extras=["test"]) == ["test"]
    (project.root / "kernels/new.cpp").write_text("int x;")
    assert project.set_up("stop") == []
    assert project.set_up("chat") == ["kernels"]
    assert project.set_up(CMAKE_ARGS="-DGGML_NATIVE=OFF") == ["llama.cpp", "kernels"]
    assert project.set_up(outputs=COMPILER | nvidia()) == ["cuda", "llama.cpp", "kernels"]


def test_a_wheel_is_checked_and_then_kept_wherever_it_came_from(project):
    project.kinds = {"cpu"}
    assert project.set_up(outputs={}, STRATA_WHEELS="http://127.0.0.1") == [
        *("tools", "compiler", *FIRST_STEPS[1:], "check")
    ]
    project.kinds = set()
    assert project.set_up(outputs={}) == []


@pytest.mark.parametrize("step", ["llama.cpp", "check"])
def test_a_wheel_that_fails_is_replaced_by_a_build_once(project, capsys, step):
    project.kinds, project.failing = {"cpu"}, [step]
    project.set_up()
    assert project.got() == ["Installing CPU", "Building CPU"] and "It went wrong." in capsys.readouterr().err
    assert project.set_up() == []


def test_a_step_that_every_recipe_needs_ends_the_set_up(project):
    project.kinds, project.failing = {"cpu"}, ["libraries"]
    with pytest.raises(SetupError, match="Installing the libraries: failed"):
        project.set_up()
    assert project.set_up() == ["libraries", "kernels", "bindings", "check"]


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [
        (["serve", "--rpc", "pc:50052"], {}),
        (["serve", "--rpc=pc:50052"], {}),
        ([], {"STRATA_RPC": "pc:50052"}),
        ([], {"STRATA_WHEELS": " None"}),
    ],
)
def test_a_build_from_source_can_be_asked_for_and_is_then_kept(project, arguments, environment):
    project.kinds = {"cpu"}
    project.set_up()
    project.set_up(*arguments, **environment)
    assert project.got() == ["Building CPU"] and project.set_up() == []


def test_cmake_args_ask_for_a_build_from_source(project):
    project.kinds = {"cpu"}
    project.set_up(CMAKE_ARGS="-DGGML_BLAS=ON")
    assert project.got() == ["Building CPU"]


def test_without_a_cuda_wheel_or_visual_cpp_the_card_is_used_through_vulkan(project, capsys):
    gaming_pc = {"name": "Windows", "outputs": nvidia()}
    project.kinds = {"vulkan", "cpu"}
    project.set_up(**gaming_pc)
    said = capsys.readouterr().err
    assert project.got() == ["Installing Vulkan"]
    assert "CUDA is the fastest" in said and "winget install" in said and "STRATA_GPU=cuda" in said
    project.kinds.add("cu124")
    assert project.set_up(**gaming_pc) == []
    project.set_up(**gaming_pc, STRATA_GPU="cuda")
    assert project.got() == ["Installing CUDA"] and project.set_up(**gaming_pc) == []


def test_a_new_card_is_tried_once_and_what_worked_is_kept(project, capsys):
    project.set_up()
    with_card = COMPILER | nvidia("12.4")
    assert project.set_up(outputs=with_card) == [] and "only the CPU" in capsys.readouterr().err
    assert project.set_up(outputs=with_card) == [] and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("wish", "fix"), [("amd", "cuda, hip, vulkan or none"), ("hip", "Install ROCm"), ("vulkan", "glslc")]
)
def test_a_backend_that_is_asked_for_and_cannot_be_built_is_refused_before_any_step(project, wish, fix):
    with pytest.raises(SetupError, match=fix):
        project.set_up(STRATA_GPU=wish)
    assert not project.ran


def test_what_was_asked_for_once_is_kept_until_auto_is(project, monkeypatch, capsys):
    def missing(machine):
        return "" if "headers" in machine.environment.get("CMAKE_ARGS", "") else "Too old."

    monkeypatch.setattr(vulkan, "missing_for_build", missing)
    project.kinds = {"cpu"}
    project.set_up(STRATA_GPU="vulkan", CMAKE_ARGS="-DVulkan_INCLUDE_DIR=headers")
    assert project.set_up() == [] and project.set_up(STRATA_GPU="vulkan") == []
    pins = project.root / "pyproject.toml"
    pins.write_text(pins.read_text().replace("llama-cpp-python==0.3.", "llama-cpp-python==9.9."))
    project.set_up()
    assert project.got() == ["Building Vulkan"] and "Keeping CMAKE_ARGS=" in capsys.readouterr().err
    project.set_up(STRATA_GPU="auto")
    assert project.got() == ["Installing CPU"] and project.set_up() == []


@pytest.mark.parametrize("kinds", [{"cu130", "cpu"}, {"cpu"}])
def test_a_card_that_does_not_answer_or_a_compiler_that_has_gone_costs_no_build(project, kinds):
    project.kinds = kinds
    project.set_up(outputs=COMPILER | nvidia())
    assert project.got()[0].endswith("CUDA")
    assert [project.set_up(outputs=outputs) for outputs in (COMPILER, nvidia(), COMPILER | nvidia())] == [[], [], []]


def test_rpc_does_not_cost_the_gpu_unless_the_user_says(project):
    gaming_pc, rpc = {"name": "Windows", "outputs": nvidia()}, ("serve", "--rpc", "pc:50052")
    project.kinds = {"cu130", "cpu"}
    project.set_up(**gaming_pc)
    with pytest.raises(SetupError, match=r"(?s)Visual C\+\+.*STRATA_GPU=none"):
        project.set_up(*rpc, **gaming_pc)
    assert project.set_up(**gaming_pc) == []
    project.set_up(*rpc, **gaming_pc, STRATA_GPU="none")
    assert project.got() == ["Building CPU"] and project.set_up(**gaming_pc) == []


def test_a_better_backend_that_fails_to_build_leaves_the_earlier_build(project):
    project.set_up()
    project.failing = ["llama.cpp"]
    project.set_up(outputs=COMPILER | nvidia())
    assert project.got() == ["Building CUDA"] and project.set_up(outputs=COMPILER | nvidia()) == []


def test_only_two_of_cudas_wheels_are_tried(project):
    project.kinds, project.failing = {"cu130", "cu125", "cu124", "cu118", "cpu"}, ["check"] * 2
    project.set_up(outputs=nvidia())
    assert project.got() == ["Installing CUDA", "Installing CUDA", "Installing CPU"]


def test_a_wheel_that_is_fetched_again_is_checked_again(project):
    project.kinds = {"cpu"}
    project.set_up()
    project.set_up(CMAKE_ARGS="-DGGML_BLAS=ON")
    assert project.set_up(STRATA_GPU="auto") == ["llama.cpp", "check"]


def test_a_server_can_be_stopped_after_a_failed_update(project):
    project.set_up()
    (project.root / "kernels/new.cpp").write_text("int x;")
    project.failing = ["kernels"]
    with pytest.raises(SetupError):
        project.set_up("chat")
    assert project.set_up("stop") == []


def test_an_interrupted_build_for_a_new_card_leaves_the_earlier_build(project):
    project.set_up()
    project.failing, project.failure = ["llama.cpp"], KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        project.set_up(outputs=COMPILER | nvidia())
    assert project.set_up(outputs=COMPILER | nvidia(), STRATA_GPU="none") == []


@pytest.mark.parametrize("advice", [{"STRATA_GPU": "auto"}, {"STRATA_WHEELS": "http://127.0.0.1"}])
def test_auto_or_another_place_for_wheels_tries_again_but_not_at_each_start(project, capsys, advice):
    radeon = {"name": "Windows", "outputs": {"powershell": "AMD Radeon"}}
    project.set_up(**radeon)
    project.kinds, project.failing = {"vulkan"}, ["llama.cpp"]
    project.set_up(**radeon, **advice)
    assert project.got() == ["Installing Vulkan"] and capsys.readouterr().err
    assert project.set_up(**radeon, **advice) == [] and not capsys.readouterr().err


def test_a_place_for_wheels_takes_back_a_wish_for_none(project):
    project.kinds = {"cu130"}
    project.set_up(outputs=nvidia(), STRATA_WHEELS="none")
    project.set_up(outputs=nvidia(), STRATA_WHEELS="http://127.0.0.1")
    assert project.got() == ["Installing CUDA"]


def test_auto_drops_cmake_args_on_a_mac_too(project):
    project.set_up(name="Darwin", CMAKE_ARGS="-DGGML_BLAS=OFF")
    assert project.set_up(name="Darwin") == [] and project.set_up(name="Darwin", STRATA_GPU="auto") == ["llama.cpp"]


def test_another_makers_card_gets_its_own_backend(project):
    project.kinds = {"cu130", "vulkan"}
    project.set_up(name="Windows", outputs=nvidia())
    project.set_up(name="Windows", outputs={"powershell": "AMD Radeon"})
    assert project.got() == ["Installing Vulkan"]
