"""A Windows PC with nothing but Python on it, made of Wine and conda-forge's Python for Windows."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.platforms.tools import require_packages
from tests.platforms.windows_wheel import C_COMPILER
from tests.support.native import call, needs

# Debian's `wine` on the PATH is a script that asks for the 32-bit one.
_LOADER, _SERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver64"
_NTDLL = Path("/usr/lib/x86_64-linux-gnu/wine/x86_64-unix/ntdll.so")
# Extensions written in Rust import this function, which Wine 8 has only under its older name.
_PROCESS_PRNG = """
unsigned char SystemFunction036(void*, unsigned long);
__declspec(dllexport) int ProcessPrng(void* data, unsigned long long size) { return SystemFunction036(data, size); }
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def _network_variables():
    """This machine's ways to reach packages and models, such as a proxy's certificate."""
    prefixes, suffixes = ("PIP_", "HF_HUB_", "HF_ENDPOINT", "SSL_CERT_"), ("_CA_BUNDLE", "_PROXY")
    names = [name for name in os.environ if name.startswith(prefixes) or name.upper().endswith(suffixes)]
    return {name: windows_path(value) if (value := os.environ[name]).startswith("/") else value for name in names}


class Wine:
    def __init__(self, folder):
        self.python, self.drive = folder / "python", folder / "prefix/drive_c"
        self._system_calls = folder / "system_calls.so"
        self.environment = _network_variables() | {
            "HOME": str(folder),
            "PATH": os.environ["PATH"],  # for Wine itself, whose programs get WINEPATH in its place
            "LC_ALL": "C.UTF-8",  # how Wine spells file names
            "LD_PRELOAD": str(self._system_calls),
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            # Wine's own C library lacks functions that Python's packages call. Mono and Gecko would be downloaded.
            # Each `os.stat` would wait for the mount manager, which is another process.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys=d",
            "WINEPATH": f"{windows_path(self.python)};{windows_path(self.python / 'Library/bin')}",
        }

    def _install_python(self):
        if not (self.python / "python.exe").exists():
            channel = ("--override-channels", "--channel", "conda-forge", "--platform", "win-64")
            call(needs("micromamba"), "create", "--yes", *channel, "--prefix", self.python, "python=3.13")
        (self.python / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # it crashes in Wine 8, and `platform` does without
        shutil.copyfile(Path(__file__).with_name("wine_sitecustomize.py"), self.python / "Lib/sitecustomize.py")

    def _boot(self):
        # With no pipes: Wine's services would inherit them, and keep them open.
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run([_LOADER, "winecfg", "-v", "win10"], env=self.environment, check=True, **silent)
        random_numbers = self.drive / "windows/system32/bcryptprimitives.dll"
        if not random_numbers.exists():
            call(C_COMPILER, "-shared", "-o", random_numbers, "-x", "c", "-", "-ladvapi32", input=_PROCESS_PRNG)

    @contextmanager
    def running(self):
        """Sets up what is missing. Whatever still runs on this PC at the end is stopped."""
        require_packages("wine64", "g++-mingw-w64-x86-64-posix")
        self._install_python()
        source, libraries = Path(__file__).with_name("wine_system_calls.c"), (_NTDLL, f"-Wl,-rpath,{_NTDLL.parent}")
        call("cc", "-shared", "-fPIC", "-o", self._system_calls, source, *libraries)
        self.drive.parent.mkdir(exist_ok=True)
        with subprocess.Popen([_SERVER, "--foreground", "--persistent"], env=self.environment) as server:
            try:
                self._boot()
                yield self
            finally:
                server.send_signal(signal.SIGINT)

    def run(self, *command, cwd=None, variables=None):
        words, environment = [_LOADER, *map(str, command)], self.environment | (variables or {})
        with _captured() as (output, read_output), _captured() as (errors, read_errors):
            streams = {"input": b"", "stdout": output, "stderr": errors}
            result = subprocess.run(words, cwd=cwd, env=environment, check=False, **streams)
            result.stdout, result.stderr = read_output(), read_errors()
        return result

    def succeeds(self, *command, **options):
        result = self.run(*command, **options)
        assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
        return result


@contextmanager
def _captured():
    """Yields a pipe, and a function that gives all that has been written to it.

    Python under Wine starts only if its streams are pipes. Wine hands them on to every process, a background server
    included, so their end can't be waited for.
    """
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    pieces, is_over = [], threading.Event()

    def drain():
        with suppress(BlockingIOError):
            while True:
                pieces.append(os.read(reading, 2**16))

    def follow():
        while not is_over.wait(0.05):
            drain()

    def text():
        is_over.set()
        follower.join()
        drain()
        return b"".join(pieces).decode(errors="replace").replace("\r\n", "\n")

    follower = threading.Thread(target=follow)
    follower.start()
    try:
        yield writing, text
    finally:
        text()
        os.close(writing)
        os.close(reading)
