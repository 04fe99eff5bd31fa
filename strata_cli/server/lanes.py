"""Threads for parsing requests and preparing their prompts, which takes longer the larger they are."""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from strata_cli.base.cancellation import run_cancellable

Result = TypeVar("Result")

# By the largest body in bytes that a lane takes; the last takes any. Python runs one thread at a time, so more threads
# for large bodies would only slow the small ones down.
_THREADS = {2**14: 8, 2**16: 4, 2**18: 2, 2**20: 2, 2**22: 1, 2**24: 1, 2**26: 1, 2**63: 1}


class Lanes:
    """A request waits only behind others of about its own size."""

    def __init__(self) -> None:
        self._pools = [ThreadPoolExecutor(threads, "strata-prepare") for threads in _THREADS.values()]

    async def run(self, body_bytes: int, work: Callable[[], Result]) -> Result:
        """If this is cancelled, work that hasn't begun is dropped, and work that has stops at its next check."""
        pool, cancelled = self._pools[bisect_left(list(_THREADS), body_bytes)], threading.Event()
        try:
            return await asyncio.wrap_future(pool.submit(run_cancellable, work, cancelled))
        finally:
            cancelled.set()
