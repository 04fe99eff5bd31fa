"""Quantizes a GGUF with llama.cpp."""

import ctypes
import os
from contextlib import chdir
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.llama.library import Library, llama, take_error
from strata_cli.planning.machine import usable_cores


def quantize_file(source: Path, target: Path, file_type: int) -> None:
    Library()
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread, parameters.max_buf_size = file_type, usable_cores(), 128 * 2**20
    # On Windows, llama.cpp reads the target's path in the system's code page, and a user's folder may have any letters.
    paths = os.fsencode(source.absolute()), os.fsencode(target.name)
    with chdir(target.parent):
        failed = llama.llama_model_quantize(*paths, ctypes.byref(parameters))
    if failed:
        raise StrataError(f"Quantizing failed: {take_error()}.\nCheck the free disk space, or try another --quant.")
