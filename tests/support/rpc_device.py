"""llama.cpp's RPC server on loopback, which looks like a GPU with memory of its own."""

import ctypes
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.support.program import ROOT, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def rpc_device():
    port = free_port()
    command = [sys.executable, "-m", __name__, f"127.0.0.1:{port}"]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening)
        yield f"127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    from strata_cli.llama.library import Library

    library, one = Library(), ctypes.c_size_t(1)
    devices = (ctypes.c_void_p * 1)(library.call("ggml_backend_dev_by_type", ctypes.c_void_p, 0))
    library.call("ggml_backend_rpc_start_server", None, sys.argv[1].encode(), None, one, one, devices)
