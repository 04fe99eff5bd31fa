"""A llama.cpp that, like a build for CUDA, can't be loaded without some libraries."""

import os
import subprocess
import sys

from tests.support.native import call
from tests.support.program import ROOT

_START = """
from strata_cli.llama.library import Library
Library()
print(open("/proc/self/maps").read())
"""


def write_library(path, *needed):
    """It is empty, and names what it needs with no folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    call(
        "cc",
        "-shared",
        "-xc",
        os.devnull,
        "-xnone",
        "-Wl,--no-as-needed",
        *needed,
        f"-Wl,-soname,{path.name}",
        "-o",
        path,
    )
    return path


def start_llama_cpp(folder, needed, site_packages, **variables):
    """Runs a process that starts such a llama.cpp, and prints the files that it then has mapped."""
    from strata_cli.llama.library import llama

    real = llama._base_path
    write_library(folder / "libllama.so", real / "libllama.so", f"-Wl,-rpath,{real}", *needed)
    variables |= {"LLAMA_CPP_LIB_PATH": str(folder), "PYTHONPATH": os.pathsep.join([str(site_packages), str(ROOT)])}
    command = [sys.executable, "-c", _START]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
