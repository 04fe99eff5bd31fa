"""Lets slow work on a thread stop once nobody wants its result."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class WorkCancelled(BaseException):
    """Not an Exception, so that code which reports a template's or a schema's faults lets it through."""


def run_cancellable(work: Callable[[], Result], cancelled: threading.Event) -> Result:
    """Once `cancelled` is set, the next `stop_if_cancelled` inside `work` raises WorkCancelled."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    cancelled = _cancelled.get()
    if cancelled and cancelled.is_set():
        raise WorkCancelled
