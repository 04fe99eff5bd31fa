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

Result = TypeVar("Result")

KILLED = "it was killed, perhaps for want of memory"  # the cause of a death by SIGKILL

_DYING_SECONDS = 30
_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # or an abort would stop to attach a debugger
    "GOMP_SPINCOUNT": "30000",  # under a millisecond; by default, ggml's threads spin for longer than a time slice
    "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with ggml's
}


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
        # In a group of its own, so that Ctrl+C reaches only the parent. -P keeps the current folder off the path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**_ENVIRONMENT, **os.environ, **(environment or {})},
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
        status = self._process.returncode or 0
        name = next((known.name for known in signal.Signals if known == -status), f"exit status {status}")
        if name == "SIGKILL":
            return KILLED
        if name == "SIGBUS":
            return "the model's file could not be read; it may have been changed, or its drive removed"
        return f"{name}: {' '.join(self._last_lines)[-500:]}" if self._last_lines else name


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

    def listen() -> None:
        try:
            for message in channel:
                receive(message)
        finally:
            leave()

    threading.Thread(target=listen, daemon=True).start()
    return channel
