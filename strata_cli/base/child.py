"""Child processes for native code that can abort or can't be interrupted.

Messages are pickled over the child's standard input and output. The child exits as soon as its input closes, so it
can't outlive a parent that is killed.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, NoReturn, TypeVar, cast

from strata_cli.base.errors import StrataError
from strata_cli.base.programs import Command

Result = TypeVar("Result")

KILLED = "it was killed, perhaps for want of memory"  # the cause of a death by SIGKILL

_DYING_SECONDS = 30
_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # or an abort would stop to attach a debugger
    "GOMP_SPINCOUNT": "30000",  # under a millisecond; by default, ggml's threads spin for longer than a time slice
    "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with ggml's
}

_UNREADABLE = "the model's file could not be read; it may have been changed, or its drive removed"
# Windows has no signals. A process that crashes there exits with the code of its exception.
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_WINDOWS_PAGE_ERROR = 0xC0000006
_WINDOWS_KILLS = (15, 0xFFFFFFFF, 0xC0000017, 0xC000012D)  # by psutil, by Stop-Process, and twice for want of memory


def python_module(module: str) -> Command:
    """The command that runs a module in this Python, without the current folder on its path.

    On Windows, a venv's python.exe is a launcher that starts the real one as its child. Its process id would not be the
    module's, and to wait for it would not be to wait until the module's files and memory are free. So the real one is
    started, and is told of the venv as the launcher would tell it.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and not os.path.samefile(real, sys.executable):
        return Command([real, "-P", "-m", module], {"__PYVENV_LAUNCHER__": sys.executable})
    return Command([sys.executable, "-P", "-m", module], {})


def describe_exit(status: int, last_words: str, platform: str = sys.platform) -> str:
    """`last_words` are the end of what the process wrote to its standard error."""
    if platform == "win32":
        # The Task Manager's status is 1. So is that of a child that fails, but it says why.
        is_killed = status in _WINDOWS_KILLS or (status == 1 and not last_words)
        is_unreadable, name = status == _WINDOWS_PAGE_ERROR, _WINDOWS_CRASHES.get(status)
    else:
        name = next((known.name for known in signal.Signals if known == -status), None)
        is_killed, is_unreadable = name == "SIGKILL", name == "SIGBUS"
    if is_killed:
        return KILLED
    if is_unreadable:
        return _UNREADABLE
    name = name or (f"exit status {status}" if status < 256 else f"exit status 0x{status:X}")
    return f"{name}: {last_words}" if last_words else name


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lock = threading.Lock()

    def send(self, message: object) -> None:
        """Does nothing if the other process has exited. Reading from the channel then ends, which shows that."""
        self._write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _write(self, data: bytes) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._outgoing.write(data)
            self._outgoing.flush()

    def __iter__(self) -> Iterator[Any]:
        with self._incoming, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._incoming)

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._outgoing.close()


class _QueuedChannel(Channel):
    """`send` never blocks, even if the child has hung and its pipe is full."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        super().__init__(incoming, outgoing)
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._drain, daemon=True).start()

    def _write(self, data: bytes) -> None:
        self._unsent.put(data)

    def _drain(self) -> None:
        while data := self._unsent.get():
            super()._write(data)
        super().close()

    def close(self) -> None:
        self._unsent.put(b"")


class Child:
    """The parent's handle on `python -m module`."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        command, variables = python_module(module)
        # In a group of its own, so that Ctrl+C reaches only the parent.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**_ENVIRONMENT, **os.environ, **variables, **(environment or {})},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._process.pid
        self.channel = _QueuedChannel(cast(IO[bytes], self._process.stdout), cast(IO[bytes], self._process.stdin))
        self._last_lines: deque[str] = deque(maxlen=3)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stderr) as errors:
            self._last_lines.extend(text for line in errors if (text := line.decode(errors="replace").strip()))

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver can't die until that returns
            self._process.wait(_DYING_SECONDS)
        self.channel.close()

    def cause_of_death(self) -> str:
        """Why the child exited, in words for the user. Call it once the child's messages have ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        self._listener.join(1)
        return describe_exit(self._process.returncode or 0, " ".join(self._last_lines)[-500:])


def leave(status: int = 0) -> NoReturn:
    """Exits at once: other threads may be deep in native code, and there is nothing to save."""
    os._exit(status)


def or_leave(parent: Channel, work: Callable[[], Result]) -> Result:
    """Runs `work` in a child. If it raises, the parent is told why and the process exits. Wrap each thread in it."""
    try:
        return work()
    except StrataError as error:
        parent.send(error)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    leave(1)


def connect_to_parent(receive: Callable[[Any], None]) -> Channel:
    """The child's side. `receive` is called on another thread, with each of the parent's messages."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # native code prints to standard output
    # On Windows, loading numpy's DLLs looks at standard input, and would wait for as long as a read of it is pending.
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    if sys.platform == "win32":  # or a crash would wait for a click on a dialog, and look like a stall
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)

    def listen() -> None:
        try:
            for message in channel:
                receive(message)
        finally:
            leave()

    threading.Thread(target=listen, daemon=True).start()
    return channel
