"""What llama.cpp and the kernels find on this machine, and what they would give a model there."""

import ctypes
from contextlib import suppress

from strata_cli.llama.devices import find_devices
from strata_cli.llama.gpu.start import GpuStart
from strata_cli.llama.kernel_coverage import types_without_kernel
from strata_cli.llama.kernels import Kernels, KernelsUnavailableError
from strata_cli.llama.library import PINNED_VERSION, Library, llama
from strata_cli.llama.measure.buffers import Measurer
from strata_cli.llama.measure.head_check import with_usable_head
from strata_cli.planning.machine import Installation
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
    kernels, problem = None, ""
    try:
        kernels = Kernels(library)
    except KernelsUnavailableError as error:
        problem = str(error)
    machine, _ = find_devices(library, kernels, rpc)
    return Installation(machine, PINNED_VERSION, backends, features, kernels.description if kernels else "", problem)


def plan_model(spec: ModelSpec) -> Provision:
    library, kernels = Library(), None
    with suppress(KernelsUnavailableError):
        kernels = Kernels(library) if spec.options.backend == "strata" else None
    machine, devices = find_devices(library, kernels, spec.options.rpc)
    spec = with_usable_head(spec)
    start = GpuStart(spec, machine, lambda _: None, has_kernels=kernels is not None, afresh=False)
    with Measurer(spec, library, devices) as measure:
        plan = make_plan(spec.shape, machine, spec.options, measure, start.engines[0])
    head_problem = spec.head_problem or plan.head_problem
    return Provision(plan, kernels.description if kernels else None, types_without_kernel(spec, kernels), head_problem)
