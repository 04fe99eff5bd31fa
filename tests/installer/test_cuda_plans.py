"""Which of CUDA's releases the set-up takes for a driver and its cards."""

import re

import pytest

from strata_cli.installer.cuda import Driver, find_driver, prebuilt_plans, source_plan
from tests.support.systems import nvidia, system

TWELVES = ["cu125", "cu124", "cu123", "cu122", "cu121"]


@pytest.mark.parametrize(
    ("name", "cuda", "cards", "kinds"),
    [
        ("Linux", "13.3", "8.9", ["cu132", "cu130", *TWELVES, "cu118"]),
        ("Windows", "13.1", "8.6", ["cu130", "cu125", "cu124", "cu118"]),
        ("Linux", "12.2", "7.5", ["cu122", "cu121", "cu118"]),
        ("Linux", "12.10", "12.0", TWELVES),  # 11.8's wheel has no PTX for a later card
        ("Linux", "13.0", "8.9\n6.1", [*TWELVES, "cu118"]),  # CUDA 13 has no code for the second card
        ("Linux", "12.4", "5.2", []),
        ("Linux", "11.7", "8.6", []),
    ],
)
def test_a_prebuilt_wheel_fits_the_driver_and_every_card(tmp_path, name, cuda, cards, kinds):
    machine = system(tmp_path, name, outputs=nvidia(cuda, cards))
    assert [plan.kind for plan in prebuilt_plans(machine, find_driver(machine))] == kinds


def test_the_libraries_and_our_kernels_take_the_release_that_the_wheel_was_built_with(tmp_path):
    for plan in prebuilt_plans(system(tmp_path), Driver((13, 2), ((8, 9),))):
        major, minor = re.fullmatch(
            r"cuda-toolkit\[cudart,cublas,nvrtc\]==(\d+)\.(\d)\.\d", *plan.requirements
        ).groups()
        assert plan.kind == f"cu{major}{minor}" and f"-DSTRATA_NVRTC={major}.{minor}" in plan.kernel_arguments


@pytest.mark.parametrize("outputs", [{}, nvidia("N/A"), nvidia(card="[N/A]"), nvidia(card="")])
def test_there_is_no_driver_unless_it_names_a_release_and_a_card(tmp_path, outputs):
    assert find_driver(system(tmp_path, outputs=outputs)) is None


@pytest.mark.parametrize(
    ("cuda", "card", "release"), [((13, 1), (8, 9), "13.0.2"), ((12, 9), (8, 9), None), ((13, 0), (6, 1), None)]
)
def test_only_cuda_13_builds_llama_cpp_from_wheels(tmp_path, cuda, card, release):
    plan = source_plan(system(tmp_path), Driver(cuda, (card,)), tmp_path)
    assert (plan and plan.requirements[0].partition("==")[2]) == release
