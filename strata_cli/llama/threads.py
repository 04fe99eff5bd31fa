"""The threads that compute on the CPU."""

import ctypes

from strata_cli.llama.kernels import Kernels
from strata_cli.llama.library import Library, llama
from strata_cli.planning.load import FreeCores

# From this many tokens on, jobs are so long that a thread on a shared core adds about as much as it holds up.
# The batch is long too, and may well outlast whatever else is running.
_LONG_BATCH_TOKENS = 64


class ThreadPool:
    """One for the process, shared by every context and by Strata's kernels.

    Unless it is `fixed`, a short batch leaves out a thread for each core that other programs are keeping busy.
    """

    def __init__(self, library: Library, kernels: Kernels | None, threads: int, *, fixed: bool = False) -> None:
        parameters = ctypes.create_string_buffer(1024)  # room for ggml_threadpool_params, which ggml fills in
        library.call("ggml_threadpool_params_init", None, parameters, threads)
        self._handle = ctypes.c_void_p(library.call("ggml_threadpool_new", ctypes.c_void_p, parameters))
        if kernels:
            kernels.share_thread_pool(self._handle)
        self._threads, self._has_kernels = threads, kernels is not None
        self._free_cores = None if fixed or threads == 1 else FreeCores(threads)

    def attach(self, context: int) -> None:
        llama._lib.llama_attach_threadpool(ctypes.c_void_p(context), self._handle, self._handle)  # has no binding

    def process(self, context: int, batch: int, tokens: int = 1) -> int:
        """Runs a batch. Returns llama.cpp's status."""
        if self._free_cores:
            free = self._free_cores.count()
            threads = self._threads if self._has_kernels and tokens >= _LONG_BATCH_TOKENS else free
            llama.llama_set_n_threads(context, threads, threads)
        return int(llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch))
