"""The threads that compute on the CPU."""

import ctypes

from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import Library, llama


class ThreadPool:
    """One for the process, shared by every context and by Strata's kernels."""

    def __init__(self, library: Library, kernels: Kernels | None, threads: int) -> None:
        parameters = ctypes.create_string_buffer(1024)  # room for ggml_threadpool_params, which ggml fills in
        library.call("ggml_threadpool_params_init", None, parameters, threads)
        self._handle = ctypes.c_void_p(library.call("ggml_threadpool_new", ctypes.c_void_p, parameters))
        if kernels:
            kernels.share_thread_pool(self._handle)

    def attach(self, context: int) -> None:
        llama._lib.llama_attach_threadpool(ctypes.c_void_p(context), self._handle, self._handle)  # has no binding

    def process(self, context: int, batch: int) -> int:
        """Runs a batch. Returns llama.cpp's status."""
        return int(llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch))
