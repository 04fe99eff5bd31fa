"""Imports llama.cpp's bindings. A build for CUDA may have its runtime and cuBLAS only in NVIDIA's wheels."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError

_CUDA_LIBRARIES = ("cudart", "cublasLt", "cublas")  # each after those that it needs
_ADVICE = (
    "If it was set up for a GPU, check the driver, or run the set-up with STRATA_GPU=auto to choose afresh. "
    "Otherwise delete .venv and run the set-up again."
)
if sys.platform == "win32":
    _ADVICE += "\nA prebuilt llama.cpp also needs Microsoft's Visual C++ Redistributable."


def _in_nvidias_wheels(pattern: str) -> list[Path]:
    """CUDA 13's wheels share one folder under nvidia/, and older ones have one each."""
    return [path for folder in sys.path for path in Path(folder, "nvidia").glob(f"*/{pattern}")]


def _offer_cuda_libraries() -> None:
    """Their names hold CUDA's major version, so llama.cpp takes only those that it was built for."""
    for name in _CUDA_LIBRARIES:
        if sys.platform == "win32":
            for path in _in_nvidias_wheels(f"bin/**/{name}64_*.dll"):
                os.add_dll_directory(str(path.parent))
                os.environ["PATH"] = f"{path.parent}{os.pathsep}{os.environ.get('PATH', '')}"  # the bindings search it
        else:
            for path in _in_nvidias_wheels(f"lib/lib{name}.so.*"):
                ctypes.CDLL(str(path))  # a running process can't add to its search path, but finds what is loaded


def import_bindings() -> Any:
    """The package, untyped, since its own annotations don't describe what ctypes accepts."""
    try:
        # The system's libraries first: a llama.cpp that was built with its toolkit may need newer ones than a wheel's.
        import llama_cpp
    except (RuntimeError, OSError):
        try:
            _offer_cuda_libraries()
            import llama_cpp
        except (RuntimeError, OSError) as error:
            raise EngineError(f"Can't load llama.cpp: {error}\n{_ADVICE}") from None
    return llama_cpp
