"""How many cores other programs leave free."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from strata_cli.planning.machine import allowed_cpus

_WINDOW_SECONDS = 0.2  # the system counts in ticks of 10 to 16 ms
# A program that wants a whole core gets only half of one that it shares with a thread of ours.
_TAKEN_SHARE = 0.4


@dataclass(frozen=True)
class Usage:
    """Running totals, in seconds."""

    wall: float
    others: float  # spent by other processes on the CPUs that this one may use
    cpus: int


def read_usage() -> Usage:
    allowed = allowed_cpus()
    times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in allowed)
    busy = sum(each.user + each.system + getattr(each, "nice", 0) for each in times)
    return Usage(time.perf_counter(), busy - time.process_time(), len(allowed))


class FreeCores:
    def __init__(
        self, most: int, read: Callable[[], Usage] = read_usage, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._most, self._read, self._clock = most, read, clock
        self._last, self._counts = read(), deque([most], maxlen=2)

    def count(self) -> int:
        """From 1 to `most`. It rises at once, but falls only after two busy windows in a row, to ignore bursts."""
        if self._clock() - self._last.wall >= _WINDOW_SECONDS:
            now = self._read()
            taken = (now.others - self._last.others) / (now.wall - self._last.wall)
            self._counts.append(max(1, min(self._most, now.cpus - math.floor(taken + 1 - _TAKEN_SHARE))))
            self._last = now
        return max(self._counts)
