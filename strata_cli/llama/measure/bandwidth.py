"""How fast this machine reads its RAM."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that the threads read together, at best, from far more memory than any cache holds."""
    parts = np.array_split(np.ones(2**27, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - start

        return 2**29 / min(seconds() for _ in range(20))
