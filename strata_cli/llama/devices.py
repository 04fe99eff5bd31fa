"""The GPUs that llama.cpp can use: this computer's, and other computers' over RPC."""

import ctypes
import os
import socket
from ctypes import c_char_p, c_size_t, c_void_p

from strata_cli.base.errors import EngineError
from strata_cli.llama.library import Library, take_error
from strata_cli.planning.machine import Gpu, Machine, available_ram, usable_cores

_GPU, _INTEGRATED_GPU = 1, 2


def _add_rpc_server(library: Library, endpoint: str) -> None:
    registry = c_void_p(library.call("ggml_backend_reg_by_name", c_void_p, b"RPC"))
    if not registry:
        raise EngineError("This build of llama.cpp has no RPC support.\nRun the set-up script, which builds it in.")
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


def find_devices(library: Library, rpc: str | None) -> tuple[Machine, list[c_void_p]]:
    """The machine, and ggml's handle for each of its GPUs. Call it once in a process."""
    path = os.environ.get("GGML_BACKEND_PATH")  # ggml's own variable, for a backend that was built apart from it
    if path and not library.call("ggml_backend_load", c_void_p, os.fsencode(path)):
        raise EngineError(f"Can't load the ggml backend {path}: {take_error()}.\nCorrect or unset GGML_BACKEND_PATH.")
    for endpoint in rpc.split(",") if rpc else ():
        _add_rpc_server(library, endpoint)
    found: dict[str, tuple[Gpu, c_void_p]] = {}
    for index in range(library.call("ggml_backend_dev_count", c_size_t)):
        device = c_void_p(library.call("ggml_backend_dev_get", c_void_p, c_size_t(index)))
        kind = library.call("ggml_backend_dev_type", ctypes.c_int, device)
        if kind in (_GPU, _INTEGRATED_GPU):
            free, total = c_size_t(), c_size_t()
            library.call("ggml_backend_dev_memory", None, device, ctypes.byref(free), ctypes.byref(total))
            name, about = (
                library.call(f"ggml_backend_dev_{w}", c_char_p, device).decode() for w in ("name", "description")
            )
            shared = kind == _INTEGRATED_GPU or name.startswith(("MTL", "Metal"))
            found[name] = Gpu(name, about, free.value, total.value, shared), device
    chosen = [pair for pair in found.values() if not pair[0].integrated] or list(found.values())[:1]
    return Machine(available_ram(), usable_cores(), tuple(gpu for gpu, _ in chosen)), [device for _, device in chosen]
