"""How fast this machine reads its RAM and its disks."""

import errno
import mmap
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from strata_cli.base.errors import StrataError

# As the disk tier reads: a matrix of an expert at a time, on six threads.
_READ_BYTES, _READERS = 2**19, 6
_SAMPLE_BYTES = 2**27
_HUGE_PAGE = 2**21
_ROUNDS, _ROUND_SECONDS = 3, 1


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that the threads read together, at best, from far more memory than any cache holds."""
    parts = np.array_split(np.ones(2**27, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - start

        return 2**29 / min(seconds() for _ in range(20))


def _open_uncached(path: Path) -> int:
    """A descriptor whose reads pass the system's cache by."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        share_all, no_buffering = 7, 0x20000000
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, no_buffering, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)
    elif sys.platform == "darwin":
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return descriptor
    else:
        return os.open(path, os.O_RDONLY | os.O_DIRECT)


def _new_buffer() -> memoryview:
    """On a page's boundary, as an uncached read needs. Huge pages, which the slots have, can make it far faster."""
    memory = mmap.mmap(-1, 3 * _HUGE_PAGE, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # the system has none
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[_HUGE_PAGE : _HUGE_PAGE + _READ_BYTES]


def _read_places(path: Path, deadline: float, places: list[int], buffer: memoryview) -> int:
    """Returns the bytes that it has read by the deadline."""
    total = 0
    with open(_open_uncached(path), "rb", buffering=0) as file:
        for place in places:
            file.seek(place)
            total += file.readinto(buffer)
            if time.perf_counter() > deadline:
                break
    return total


def _read_speed(path: Path) -> float:
    starts = range(0, max(path.stat().st_size - _READ_BYTES, 0) + 1, _READ_BYTES)
    places = random.sample(starts, min(len(starts), _SAMPLE_BYTES // _READ_BYTES))
    shares = [places[first::_READERS] for first in range(_READERS)]
    buffers, best = [_new_buffer() for _ in shares], 0.0
    with ThreadPoolExecutor(_READERS) as pool:
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            total = sum(pool.map(partial(_read_places, path, start + _ROUND_SECONDS), shares, buffers))
            seconds = time.perf_counter() - start
            best = max(best, total / seconds)
            if seconds > _ROUND_SECONDS:  # a hard disk, whose own cache would hold the little that it has read
                break
    return best


def _write_sample(path: Path) -> None:
    with path.open("wb", buffering=0) as file:
        if sys.platform == "darwin":  # which would otherwise answer uncached reads from what was just written
            import fcntl

            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        noise = np.random.default_rng()  # a file system may compress anything else
        for _ in range(_SAMPLE_BYTES // _READ_BYTES):
            file.write(noise.bytes(_READ_BYTES))
        os.fsync(file.fileno())


def disk_bandwidth(place: Path) -> float:
    """Bytes a second of uncached reads all over a file, at best. In a folder, a temporary file is written for that."""
    try:
        if not place.is_dir():
            return _read_speed(place)
        with tempfile.TemporaryDirectory(prefix=".strata-disk-speed-", dir=place) as folder:
            _write_sample(Path(folder, "sample"))
            return _read_speed(Path(folder, "sample"))
    except OSError as error:
        reason = "its file system has no uncached reads" if error.errno == errno.EINVAL else error.strerror
        raise StrataError(f"The speed of the disk at {place} can't be measured: {reason}.") from None
