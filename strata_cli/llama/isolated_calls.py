"""The functions that isolated.py runs in a child."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata_cli.base.errors import StrataError
from strata_cli.llama.devices import find_devices
from strata_cli.llama.gpu.engine import why_unavailable
from strata_cli.llama.gpu.start import GpuStart
from strata_cli.llama.kernel_coverage import types_without_kernel
from strata_cli.llama.kernels import Kernels, KernelsUnavailableError
from strata_cli.llama.library import PINNED_VERSION, Library, llama, take_error
from strata_cli.llama.measure.buffers import Measurer
from strata_cli.llama.measure.head_check import with_usable_head
from strata_cli.planning.machine import Installation, usable_cores
from strata_cli.planning.plan import make_plan
from strata_cli.planning.spec import ModelSpec, Provision


def inspect(rpc: str | None) -> Installation:
    library = Library()
    count = library.call("ggml_backend_reg_count", ctypes.c_size_t)
    registries = (library.call("ggml_backend_reg_get", ctypes.c_void_p, ctypes.c_size_t(n)) for n in range(count))
    backends = tuple(
        library.call("ggml_backend_reg_name", ctypes.c_char_p, ctypes.c_void_p(r)).decode() for r in registries
    )
    features = llama.llama_print_system_info().decode().replace(" = 1 |", "").strip()
    kernels = problem = ""
    try:
        kernels = Kernels(library).description
    except KernelsUnavailableError as error:
        problem = str(error)
    return Installation(find_devices(library, rpc)[0], PINNED_VERSION, backends, features, kernels, problem)


def plan_model(spec: ModelSpec) -> Provision:
    library, kernels = Library(), None
    with suppress(KernelsUnavailableError):
        kernels = Kernels(library) if spec.options.backend == "strata" else None
    machine, devices = find_devices(library, spec.options.rpc)
    spec = with_usable_head(spec)
    start = GpuStart(spec, machine.gpu_descriptions, why_unavailable(kernels, devices), lambda _: None, afresh=False)
    with Measurer(spec, library, devices) as measure:
        plan = make_plan(spec.shape, machine, spec.options, measure, in_stream=start.in_stream)
    return Provision(
        plan, kernels.description if kernels else None, types_without_kernel(spec, kernels), spec.head_problem
    )


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that the threads read together, at best, from far more memory than any cache holds."""
    parts = np.array_split(np.ones(2**27, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - start

        return 2**29 / min(seconds() for _ in range(20))


def quantize(source: Path, target: Path, file_type: int) -> None:
    Library()
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread, parameters.max_buf_size = file_type, usable_cores(), 128 * 2**20
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)):
        raise StrataError(f"Quantizing failed: {take_error()}.\nCheck the free disk space, or try another --quant.")
