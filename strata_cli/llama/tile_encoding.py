"""A picture tile on its way through the projector, which can take many seconds.

It runs on a thread of its own, but only while it is given a turn: between nodes of the graph it waits at a gate. So
other sequences decode meanwhile, and never compete with it for cores.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, wait

_NODES_BETWEEN_GATES = 4


class Encoding:
    def __init__(self, tile: int, worker: Executor, encode: Callable[["Encoding"], None]) -> None:
        self.tile = tile
        self._gate = threading.Event()
        self._abandoned = False
        self._nodes = 0
        self._result = worker.submit(encode, self)

    @property
    def done(self) -> bool:
        return self._result.done()

    def advance(self, seconds: float) -> bool:
        """Gives it a turn. Returns whether it got any further, and raises what it raised."""
        before = self._nodes
        self._gate.set()
        if wait([self._result], seconds).done:
            self._result.result()
            return True
        self._gate.clear()
        return self._nodes > before

    def abandon(self) -> None:
        self._abandoned = True
        self._result.cancel()
        self._gate.set()

    def on_node(self, *, asking: bool) -> bool:
        """ggml asks of each node whether to stop after it, and then whether to go on."""
        if asking:
            self._nodes += 1
            return self._nodes % _NODES_BETWEEN_GATES == 0
        self._gate.wait()
        return not self._abandoned
