"""How often a reply is drawn. The model's threads wait for each other, so time taken from one is lost to all."""

import time

SHORTEST_FRAME, LONGEST_FRAME = 0.1, 0.25
_CORE_SHARE = 0.04  # that this process aims to keep to


class Pace:
    def __init__(self) -> None:
        self._cost = 0.0  # of a recent frame, in seconds of a core
        self._used = time.process_time()

    def next_frame(self) -> float:
        """Call it once a frame, for the seconds to wait."""
        before, self._used = self._used, time.process_time()
        self._cost += (self._used - before - self._cost) / 4
        return min(max(self._cost / _CORE_SHARE, SHORTEST_FRAME), LONGEST_FRAME)
