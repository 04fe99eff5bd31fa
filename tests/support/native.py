"""Builds the C++ in kernels/, into pytest's cache, so that a second run compiles only what has changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.program import ROOT

KERNELS = ROOT / "kernels"
CMAKE = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return program


def build(config, name, target, *options):
    if sys.platform != "linux":
        pytest.skip("the C++ tests are built for Linux")
    folder = config.cache.mkdir(f"kernels-{name}")
    call(CMAKE, "-S", KERNELS, "-B", folder, "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *options)
    call(CMAKE, "--build", folder, "--target", target, "--parallel", min(os.cpu_count(), 8))
    return folder


def build_stand_in(config, llama_source):
    """The stand-in for CUDA, and a copy of Strata that is linked to it. Returns their folder."""
    needs("nvcc")
    if "CUDA_HEADERS" not in os.environ:
        needs("micromamba")
    objects = build(config, "release", "strata_objects", "-DSTRATA_TESTS=ON", "-DSTRATA_NATIVE=ON")
    folder = config.cache.mkdir("cuda-stand-in")
    variables = {"STRATA_OBJECTS": str(objects), "JOBS": str(min(os.cpu_count(), 8))}
    call(KERNELS / "tests/cuda/build", llama_source, ROOT, folder, env=os.environ | variables)
    return folder
