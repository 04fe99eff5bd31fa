"""A request's events, as a blocking iterator."""

import queue
from collections.abc import Iterator
from typing import Self

from strata_cli.engine.client import Engine
from strata_cli.engine.types.events import Event, Finish
from strata_cli.engine.types.request import Request


class EventStream:
    """The request starts at once. Leaving a `with` block early cancels it."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._queue: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.finish: Finish | None = None
        (self._number,) = engine.submit([request], self._receive)

    def _receive(self, _: int, events: list[Event]) -> None:
        for event in events:
            self._queue.put(event)

    def __iter__(self) -> Iterator[Event]:
        while self.finish is None:
            try:
                event = self._queue.get(timeout=0.5)  # on Windows, only a wait that times out lets Ctrl+C through
            except queue.Empty:
                continue
            if isinstance(event, Finish):
                self.finish = event
            yield event

    def cancel(self) -> None:
        """From any thread. The events go on to their Finish."""
        if self.finish is None:
            self._engine.cancel(self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
