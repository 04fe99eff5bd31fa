"""The GPUs that llama.cpp can use: this computer's, and other computers' over RPC."""

import ctypes
import os
import socket
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import replace

from strata_cli.base.errors import EngineError
from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import Library, take_error
from strata_cli.planning.machine import Gpu, Machine, available_ram, usable_cores

_GPU, _INTEGRATED_GPU = 1, 2
_F32, _I32 = 0, 26
_SIDE = 256  # of the square matrices that a device is asked about
_LONG_BATCH = 4096  # tokens: more than any backend wants before it offloads


class _Properties(ctypes.Structure):
    """ggml_backend_dev_props."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", ctypes.c_int),
        ("device_id", c_char_p),
        ("is_asynchronous", c_bool),
        ("has_host_buffer", c_bool),
        ("computes_on_host_memory", c_bool),  # buffer_from_host_ptr
        ("other_capabilities", c_bool * 2),
    )


class _ContextParameters(ctypes.Structure):
    """ggml_init_params."""

    _fields_ = (("memory_size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def _add_rpc_server(library: Library, endpoint: str) -> None:
    registry = c_void_p(library.call("ggml_backend_reg_by_name", c_void_p, b"RPC"))
    if not registry:
        advice = "Run the set-up script once with STRATA_WHEELS=none, which builds it in."
        raise EngineError(f"This build of llama.cpp has no RPC support.\n{advice}")
    advice = "Start ggml-rpc-server there, from the same llama.cpp version, or leave out --rpc."
    host, port = endpoint.split(":")
    try:  # ggml aborts, or waits for minutes, if it can't connect
        socket.create_connection((host, int(port)), timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise EngineError(f"Can't reach the RPC device at {endpoint}: {error}.\n{advice}") from None
    address = library.call("ggml_backend_reg_get_proc_address", c_void_p, registry, b"ggml_backend_rpc_add_server")
    server = ctypes.CFUNCTYPE(c_void_p, c_char_p)(address)(endpoint.encode())
    if not server:
        raise EngineError(f"{endpoint} doesn't answer as an RPC device.\n{advice}")
    library.call("ggml_backend_register", None, c_void_p(server))


@contextmanager
def _tensor_context(library: Library) -> Iterator[c_void_p]:
    """For a few tensors that have no data."""
    context = c_void_p(library.call("ggml_init", c_void_p, _ContextParameters(2**16, None, True)))
    try:
        yield context
    finally:
        library.call("ggml_free", None, context)


def _tensor(library: Library, context: c_void_p, kind: int, *shape: int) -> c_void_p:
    return c_void_p(library.call(f"ggml_new_tensor_{len(shape)}d", c_void_p, context, kind, *map(c_int64, shape)))


def _offloads(library: Library, device: c_void_p) -> bool:
    """Asks whether the device would take over a long batch's product."""
    with _tensor_context(library) as context:
        matrix = _tensor(library, context, _F32, _SIDE, _LONG_BATCH)
        product = c_void_p(library.call("ggml_mul_mat", c_void_p, context, matrix, matrix))
        return bool(library.call("ggml_backend_dev_offload_op", c_bool, device, product))


def _refuses_experts(library: Library, device: c_void_p, count: int) -> bool:
    """Asks about one token's product with a tensor of so many experts, as llama.cpp does before it uses its cache."""
    with _tensor_context(library) as context:
        experts = _tensor(library, context, _F32, _SIDE, _SIDE, count)
        token, route = _tensor(library, context, _F32, _SIDE), _tensor(library, context, _I32, 1)
        product = c_void_p(library.call("ggml_mul_mat_id", c_void_p, context, experts, token, route))
        return not library.call("ggml_backend_dev_supports_op", c_bool, device, product)


def _largest_tensor(library: Library, device: c_void_p, memory: int) -> int | None:
    """None unless the device takes a small tensor and refuses one that would fit its memory, as Vulkan's do."""
    expert_bytes = 4 * _SIDE * _SIDE
    counts = range(1, memory // expert_bytes + 1)
    taken = bisect_left(counts, True, key=lambda count: _refuses_experts(library, device, count))
    return taken * expert_bytes if 0 < taken < len(counts) else None


def _describe(library: Library, kernels: Kernels | None, device: c_void_p) -> Gpu:
    properties = _Properties()
    library.call("ggml_backend_dev_get_props", None, device, ctypes.byref(properties))
    return Gpu(
        properties.name.decode(),
        properties.description.decode(),
        properties.memory_free,
        properties.memory_total,
        integrated=properties.type == _INTEGRATED_GPU or properties.computes_on_host_memory,
        pins_memory=properties.has_host_buffer,
        offloads=_offloads(library, device),
        runs_strata_engine=kernels is not None and kernels.runs_gpu_engine(device),
    )


def find_devices(library: Library, kernels: Kernels | None, rpc: str | None) -> tuple[Machine, list[c_void_p]]:
    """The machine, and ggml's handle for each of its GPUs. Call it once in a process."""
    path = os.environ.get("GGML_BACKEND_PATH")  # ggml's own variable, for a backend that was built apart from it
    if path and not library.call("ggml_backend_load", c_void_p, os.fsencode(path)):
        raise EngineError(f"Can't load the ggml backend {path}: {take_error()}.\nCorrect or unset GGML_BACKEND_PATH.")
    for endpoint in rpc.split(",") if rpc else ():
        _add_rpc_server(library, endpoint)
    found: dict[str, tuple[Gpu, c_void_p]] = {}
    for index in range(library.call("ggml_backend_dev_count", c_size_t)):
        device = c_void_p(library.call("ggml_backend_dev_get", c_void_p, c_size_t(index)))
        if library.call("ggml_backend_dev_type", ctypes.c_int, device) in (_GPU, _INTEGRATED_GPU):
            gpu = _describe(library, kernels, device)
            found[gpu.name] = gpu, device
    chosen = [pair for pair in found.values() if not pair[0].integrated] or list(found.values())[:1]
    # Only these are asked, since the question makes Vulkan open the device.
    gpus = tuple(replace(gpu, largest_tensor=_largest_tensor(library, device, gpu.total)) for gpu, device in chosen)
    return Machine(available_ram(), usable_cores(), gpus), [device for _, device in chosen]
