"""Wheels of llama-cpp-python, built as its maker's workflows build them, and served as its maker serves them."""

import os
import shutil
import sys
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from strata_cli.llama.library import PINNED_VERSION
from tests.support.native import call
from tests.support.program import ROOT

_TOOLS = ("scikit-build-core", "cmake", "ninja", "auditwheel", "patchelf", "wheel")


def build_tools(folder):
    """Returns the variables under which `python`, `pip` and those tools are the ones of an environment in `folder`."""
    if not (folder / "tools/bin/wheel").exists():
        call(sys.executable, "-m", "venv", folder / "tools")
        call(folder / "tools/bin/pip", "install", *_TOOLS)
    return os.environ | {"PATH": f"{folder / 'tools/bin'}{os.pathsep}{os.environ['PATH']}"}


def unpack_source(folder, tools):
    """Returns a new copy of the source package, in `folder`. A build writes into it."""
    shutil.rmtree(folder, ignore_errors=True)
    download = ("pip", "download", "--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
    call(*download, "--dest", folder, f"llama-cpp-python=={PINNED_VERSION}", env=tools)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"llama_cpp_python-{PINNED_VERSION}"


def build_wheel(source, tools, *cmake_arguments):
    """Unlike the maker's, it lacks the `common` library, which nothing loads and which is half of the compiling."""
    trimming = f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={ROOT / 'strata_cli/installer/llama_cpp.cmake'}"
    variables = tools | {"CMAKE_ARGS": " ".join(["-DGGML_NATIVE=off", trimming, *cmake_arguments])}
    call("pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", source / "dist", source, env=variables)
    return next(source.glob("dist/*.whl"))


def package_folder(index, kind):
    folder = index / kind / "llama-cpp-python"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def linux_index(folder):
    """An index with the wheel for the CPU. It goes through auditwheel, which adds a second copy of each library."""
    target = package_folder(folder / "index", "cpu")
    if not any(target.glob("*.whl")):
        tools = build_tools(folder)
        source = unpack_source(folder / "source", tools)
        wheel = build_wheel(source, tools)
        libraries = {"LD_LIBRARY_PATH": str(source / "llama_cpp/lib")}
        call("auditwheel", "repair", "--wheel-dir", target, wheel, env=tools | libraries)
        shutil.rmtree(folder / "source")
    return folder / "index"


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(index):
    """Yields the value for STRATA_WHEELS."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=index)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
