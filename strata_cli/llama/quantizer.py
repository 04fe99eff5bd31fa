"""Quantizes a GGUF with llama.cpp."""

import ctypes
import os
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.llama.library import Library, llama, take_error
from strata_cli.planning.machine import usable_cores


def quantize_file(source: Path, target: Path, file_type: int) -> None:
    Library()
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread, parameters.max_buf_size = file_type, usable_cores(), 128 * 2**20
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)):
        raise StrataError(f"Quantizing failed: {take_error()}.\nCheck the free disk space, or try another --quant.")
