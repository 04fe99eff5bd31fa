"""Compiles kernels.cu for each generation of GPU, and writes the results as the C++ that images.h declares.

NVRTC is a library, from NVIDIA's wheel in this Python. Unlike nvcc, it needs no other compiler beside it.
"""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = Path(__file__).resolve().parent.parent
SOURCE, HEADER = "cuda/kernels.cu", "gpu/kernels.h"
OLDEST_ARCHITECTURE = 50  # llama.cpp's
PTX_TARGET = "compute_75"  # the oldest that every release knows


class CompileError(Exception):
    """What went wrong, and what to do."""


class Nvrtc:
    def __init__(self, path: Path) -> None:
        # It asks for this part of itself by name, which finds only what is loaded or on the system's path.
        self._builtins = [ctypes.CDLL(str(part)) for part in _plain(path.parent, "*nvrtc-builtins*")]
        self._library = ctypes.CDLL(str(path))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.release = (major.value, minor.value)
        self.name = f"NVRTC {major.value}.{minor.value}"

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def architectures(self) -> list[int]:
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        found = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", found)
        return list(found)

    def compile(self, target: str) -> bytes:
        program = ctypes.c_void_p()
        source = ((KERNELS / SOURCE).read_bytes(), SOURCE.encode())
        headers = (1, _strings((KERNELS / HEADER).read_bytes()), _strings(HEADER.encode()))
        self._call("nvrtcCreateProgram", ctypes.byref(program), *source, *headers)
        options = _strings(b"--std=c++17", b"-default-device", f"-arch={target}".encode())
        if self._library.nvrtcCompileProgram(program, len(options), options):
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{self.name} can't compile {SOURCE} for {target}:\n{log}")
        return self._output(program, "CUBIN" if target.startswith("sm_") else "PTX")


class Nvcc:
    name = "nvcc"

    def __init__(self, program: str) -> None:
        self._program = program

    def _run(self, *arguments: str | Path) -> str:
        command = [self._program, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise CompileError(f"{self._program} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def architectures(self) -> list[int]:
        return [int(number) for number in re.findall(r"sm_(\d+)", self._run("--list-gpu-code"))]

    def compile(self, target: str) -> bytes:
        kind = "-cubin" if target.startswith("sm_") else "-ptx"
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "image")
            self._run("-std=c++17", kind, f"-arch={target}", "-I", KERNELS, "-o", output, KERNELS / SOURCE)
            return output.read_bytes()


def _strings(*texts: bytes) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*texts)


def _plain(folder: Path, pattern: str) -> list[Path]:
    """The wheel has a second, experimental build of each library."""
    return [path for path in folder.glob(pattern) if ".alt." not in path.name]


def find_nvcc() -> str | None:
    toolkits = filter(None, (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    programs = [os.environ.get("CUDACXX", "nvcc"), *(os.path.join(toolkit, "bin", "nvcc") for toolkit in toolkits)]
    return next(filter(None, map(shutil.which, programs)), None)


def find_compiler(nvrtc_release: str, nvcc: str) -> Nvrtc | Nvcc:
    """The NVRTC that is asked for. With no such wish, a toolkit's nvcc, which llama.cpp was built with, comes first."""
    if not nvrtc_release and (program := nvcc or find_nvcc()):
        return Nvcc(program)
    pattern = "nvidia/*/bin/**/nvrtc64_*.dll" if sys.platform == "win32" else "nvidia/*/lib/libnvrtc.so.*"
    installed = [Nvrtc(path) for folder in sys.path for path in _plain(Path(folder), pattern)]
    if fitting := [nvrtc for nvrtc in installed if not nvrtc_release or nvrtc.name == f"NVRTC {nvrtc_release}"]:
        return max(fitting, key=lambda nvrtc: nvrtc.release)
    if nvrtc_release:
        raise CompileError(
            f"NVRTC {nvrtc_release} is not installed for {sys.executable}.\n"
            f'Run `pip install "cuda-toolkit[nvrtc]=={nvrtc_release}.*"`.'
        )
    raise CompileError(
        "STRATA_CUDA needs nvcc or NVRTC, and neither can be found.\n"
        'Install the CUDA Toolkit, or run `pip install "cuda-toolkit[nvrtc]"` and build with --no-build-isolation.'
    )


def _array(name: str, image: bytes) -> str:
    """With a zero at the end, which PTX needs."""
    rows = (",".join(map(str, image[start : start + 32])) + ",\n" for start in range(0, len(image), 32))
    return f"alignas(16) const unsigned char {name}[] = {{\n{''.join(rows)}0}};\n"


def images_source(compiler: Nvrtc | Nvcc) -> str:
    # Machine code also runs on the later GPUs of its generation, so each generation's first is enough.
    first_of: dict[int, int] = {}
    for architecture in sorted(compiler.architectures()):
        if architecture >= OLDEST_ARCHITECTURE:
            first_of.setdefault(architecture // 10, architecture)
    arrays = [_array(f"kCode{major}", compiler.compile(f"sm_{first}")) for major, first in first_of.items()]
    arrays.append(_array("kPtx", compiler.compile(PTX_TARGET)))
    cases = "".join(f"    if (generation == {major}) return kCode{major};\n" for major in first_of)
    return (
        f'#include "cuda/images.h"\n\nnamespace strata::cuda {{\n\n{"".join(arrays)}\n'
        f"const void* machine_code(int generation) {{\n{cases}    return nullptr;\n}}\n\n"
        "const void* ptx() { return kPtx; }\n\n}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--nvrtc", default="", help="the release to use, such as 13.0")
    parser.add_argument("--nvcc", default="", help="the program to use")
    arguments = parser.parse_args()
    try:
        compiler = find_compiler(arguments.nvrtc, arguments.nvcc)
        source = images_source(compiler)
    except (CompileError, OSError) as error:
        sys.exit(str(error))
    partial = arguments.output.with_suffix(".partial")
    partial.write_text(source, encoding="ascii")
    partial.replace(arguments.output)
    print("Compiled the kernels for CUDA with", compiler.name)


if __name__ == "__main__":
    main()
