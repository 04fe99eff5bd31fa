"""Starts llama.cpp in this process, and keeps its log for error messages."""

import ctypes
import logging
import os
import re
import sys
from collections import Counter, deque
from functools import lru_cache
from typing import Any

from strata_cli.base.errors import EngineError
from strata_cli.llama.bindings import import_bindings
from strata_cli.llama.failures import OutOfMemoryError

PINNED_VERSION = "0.3.38"
_WARNING_LEVEL, _ERROR_LEVEL = 3, 4

_package = import_bindings()
llama = _package.llama_cpp

_BUFFER_LINE = re.compile(rb"(\S+) +(model|KV|RS|compute|MoE cache) (?:buffer )?size = +([0-9.]+) MiB")
# llama.cpp returns a null pointer whatever went wrong, so only its log tells a want of memory from a bad file.
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to (allocate|reserve)|bad.alloc|out of memory", re.IGNORECASE)

# llama.cpp's log callback is one per process.
_errors: deque[str] = deque(maxlen=8)
allocations: Counter[str] = Counter()  # bytes by buffer type and use, such as "CUDA0 KV"


_log = logging.getLogger("strata")
_log.addHandler(logging.NullHandler())


@lru_cache(maxsize=256)
def _log_once(level: int, line: str) -> None:
    """llama.cpp repeats some lines at every step."""
    if line:
        _log.log(level, "llama.cpp: %s", line)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        line = text.decode(errors="replace").strip()
        _errors.append(line)
        print(line, file=sys.stderr, flush=True)  # the parent quotes this if the process then aborts
        _log_once(logging.ERROR, line)
    elif level == _WARNING_LEVEL:
        _log_once(logging.WARNING, text.decode(errors="replace").strip())
    elif match := _BUFFER_LINE.search(text):
        allocations[f"{match[1].decode()} {match[2].decode()}"] += int(float(match[3]) * 2**20)


def take_error() -> str:
    """The first error that llama.cpp has logged since the last call: later ones only repeat that it failed."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return re.sub(r"^\w+: (error loading model: )?", "", first).rstrip(".")


def logged_failure(what: str, advice: str = "") -> EngineError:
    """The error to raise for a call that failed: `what`, the cause from llama.cpp's log, and the advice."""
    kind = OutOfMemoryError if any(map(_OUT_OF_MEMORY.search, _errors)) else EngineError
    return kind(f"{what}: {take_error()}.\n{advice}".rstrip())


class Library:
    def __init__(self) -> None:
        if _package.__version__ != PINNED_VERSION:
            raise EngineError(
                f"Strata needs llama-cpp-python {PINNED_VERSION}, and {_package.__version__} is installed.\n"
                f"Run `pip install llama-cpp-python=={PINNED_VERSION}`."
            )
        # With this variable, ggml spreads a graph over several streams, and expects to be given the graph whole. It
        # reads it once, as the first context is made, and that may be one that only measures a plan.
        os.environ.pop("GGML_CUDA_GRAPH_OPT", None)
        llama.llama_log_set(on_log, None)
        # The wheel has each library under several names, and each copy would have a registry of its own. So ggml is
        # reached through llama.cpp, which is made global so that Strata's kernels can find the same functions.
        self._handles = [ctypes.CDLL(llama._lib._name, ctypes.RTLD_GLOBAL)]
        if sys.platform == "win32":  # a library there doesn't show its dependencies' functions, and has one name
            names = ("ggml", "ggml-base", "ggml-cpu")
            self._handles += [llama.load_shared_library(name, llama._base_path) for name in names]
        llama.llama_backend_init()

    def has(self, name: str) -> bool:
        return any(hasattr(handle, name) for handle in self._handles)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls a ggml function that the bindings lack. Pass pointers as c_void_p."""
        function = next(getattr(handle, name) for handle in self._handles if hasattr(handle, name))
        function.restype = result
        return function(*arguments)
