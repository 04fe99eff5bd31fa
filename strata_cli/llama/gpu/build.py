"""Tells one build of the GPU's code from another, so that a self-check's result is kept for no other."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

# Strata's kernels, llama.cpp and ggml, and CUDA's runtime and driver: libcuda.so, or nvcuda.dll on Windows.
_LIBRARY = re.compile(r".*(strata_kernels|llama|ggml|cuda).*\.(so[0-9.]*|dll)", re.IGNORECASE)


def loaded_build() -> list[str]:
    """The name, size and date of each such library in this process. Call it once the GPUs have been found."""
    found = set()
    for path in {Path(mapping.path) for mapping in psutil.Process().memory_maps()}:
        if _LIBRARY.fullmatch(path.name):
            with suppress(OSError):  # it was deleted after it was loaded, and its absence makes another build
                status = path.stat()
                found.add(f"{path.name} {status.st_size} {status.st_mtime_ns}")
    return sorted(found)
