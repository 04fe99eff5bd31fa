"""Whether a prebuilt llama.cpp will do. The set-up runs this with the name of the backend that it should have."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import Sampling
from strata_cli.bench.shaped_model import Geometry, write_shaped_model
from strata_cli.llama.parent.isolated import inspect_installation, missing_details, run_briefly
from strata_cli.llama.parent.logit_error import LARGEST_ERROR, logit_error
from strata_cli.packs.shards import open_shards
from strata_cli.planning.machine import Installation
from strata_cli.planning.shape import model_shape
from strata_cli.planning.spec import ModelSpec

_GEOMETRY = Geometry(4, experts=16, hidden=256, width=128, heads=6, vocabulary=512)
# With no expert cache, the experts stay on the CPU beside a GPU too, where the two backends can be compared.
_OPTIONS = EngineOptions(max_context=512, prefill=64, parallel=1, spec=0, expert_cache="off", expert_engine="llama")
_DEVICE_NAMES = {"Metal": "MTL"}  # where they are not the backend's


def _check_devices(found: Installation, backend: str) -> None:
    if found.kernels_problem:
        raise StrataError(f"Strata's kernels can't be used with it: {found.kernels_problem}.")
    gpus = [gpu for gpu in found.machine.gpus if gpu.name.startswith(_DEVICE_NAMES.get(backend, backend))]
    if backend != "CPU" and not gpus:
        raise StrataError(f"It finds no {backend} device. Its backends are {', '.join(found.backends)}.")
    if backend == "CUDA" and not all(gpu.runs_strata_engine for gpu in gpus):
        raise StrataError("Strata's GPU engine can't run with it.")


def check_build(backend: str) -> None:
    """Raises StrataError with the first fault."""
    _check_devices(inspect_installation(None), backend)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.gguf")
        write_shaped_model(path, _GEOMETRY)
        shards = open_shards(path)
        spec = ModelSpec(path.stem, shards, None, None, model_shape(shards.headers), _OPTIONS, path.parent, Sampling())
        plain = replace(spec, options=replace(_OPTIONS, backend="ggml"))
        missing = missing_details(plain)
        if not missing:
            expected, missing = run_briefly(plain)
        if missing:
            raise StrataError(f"It lacks {', '.join(missing)}.")
        logits, _ = run_briefly(spec)
    error = max(logit_error(expected[0], logits[0]), logit_error(np.vstack(expected[1:]), np.vstack(logits[1:])))
    if not error <= LARGEST_ERROR:
        raise StrataError(f"Strata's kernels don't agree with it: their logits differ by {error:.2f} of their spread.")


if __name__ == "__main__":
    try:
        check_build(sys.argv[1])
    except StrataError as fault:
        sys.exit(str(fault))
