"""The model's process, from its start to its exit. It is watched for stalls, and its exit ends every open request."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError
from strata_cli.base.progress import Reporter
from strata_cli.engine.connection import Connection, log
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.messages import AskStatus, Events, Leaving, Loading, Shutdown, Submit
from strata_cli.engine.types.request import Request
from strata_cli.llama.parent.gpu_records import record_crash
from strata_cli.planning.spec import ModelInfo, ModelSpec

# Gets a request's index among those submitted with it, and its new events. Called on a thread of the engine's.
Sink = Callable[[int, list[Event]], None]

_CLOSED = "The model was closed."
_TICK = 0.25  # seconds, as are the rest
_LEAST_LOADING_PATIENCE = 600
# At shutdown: for a sign of life, for the step that is under way, and for all of it, the saving included.
_ANSWER_GRACE, _STEP_GRACE, _CLOSING_GRACE = 3, 40, 63


class SelfCheckCrashError(EngineError):
    """The process died in the GPU's self-check. That is recorded, so the next start uses llama.cpp's cache."""


class ModelChangedError(EngineError):
    """A file of the loaded model was written or replaced."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"The model's file {path} has changed since it was loaded.\nOpen the model again.")
        self.path = path


class EngineProcess:
    def __init__(self, spec: ModelSpec, reporter: Reporter, unwanted: threading.Event) -> None:
        """Waits for the model to load, and gives that up if `unwanted` is set."""
        self.death: str | None = None
        self.silence = 0.0  # seconds for which requests have been open with no progress
        self._patience = spec.options.stall_timeout
        self._unwanted = unwanted
        self._changed_file = spec.changed_file
        self._saves = spec.options.disk_cache_gib != 0
        self._lock = threading.RLock()  # also keeps a request's events in order, with none after its Finish
        self._sinks: dict[int, tuple[Sink, int]] = {}
        self._loading: queue.SimpleQueue[Loading | ModelInfo | None] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self.connection = Connection("strata_cli.engine.core", self._receive, self._on_death)
        try:
            self.connection.send(spec)
            self.info = self._await_loading(spec, reporter)
        except BaseException:
            self.connection.kill("it was interrupted")
            raise
        threading.Thread(target=self._watch, daemon=True).start()

    def _await_loading(self, spec: ModelSpec, reporter: Reporter) -> ModelInfo:
        patience = self._patience and max(self._patience, _LEAST_LOADING_PATIENCE)
        with reporter.task(f"Loading {spec.name}", 1) as update:
            while isinstance(message := self._next_of_loading(patience), Loading):
                update(message.done)
        if message:
            return message
        if not self.connection.reported and record_crash(self.connection.pid, self.connection.death or ""):
            raise SelfCheckCrashError(f"The GPU's self-check crashed: {self.connection.death}.\nStart again.")
        raise self.connection.reported or EngineError(
            f"The engine stopped while loading {spec.name}: {self.connection.death}.\nRun `strata doctor`."
        )

    def _next_of_loading(self, patience: float) -> Loading | ModelInfo | None:
        waited = 0.0
        while not patience or waited < patience:
            if self._unwanted.is_set():
                raise EngineError(_CLOSED)
            try:
                return self._loading.get(timeout=_TICK)
            except queue.Empty:
                waited += _TICK
        self.stall(patience)
        return None

    def _receive(self, message: Any) -> None:
        self.silence = 0
        if isinstance(message, Events):
            self._deliver(message)
        elif isinstance(message, Leaving):
            self._leaving.set()
        elif isinstance(message, Loading | ModelInfo):
            self._loading.put(message)

    def _kill_if_files_changed(self) -> None:
        """What is being computed may mix old weights with new, so it must be neither finished nor saved."""
        if self._sinks and (path := self._changed_file()):
            detail = f"The model's file {path} changed during this reply, which can't be trusted. Ask again."
            if self._end_all(FinishReason.FAILED, detail):
                log.error("The engine was stopped, since %s has changed", path)
            self.connection.kill("its file has changed")

    def _deliver(self, message: Events) -> None:
        if any(isinstance(events[-1], Finish) for _, events in message.by_request if events):
            self._kill_if_files_changed()
        with self._lock:
            for number, events in message.by_request:
                if number in self._sinks:
                    sink, index = self._sinks.pop(number) if isinstance(events[-1], Finish) else self._sinks[number]
                    sink(index, events)

    def _watch(self) -> None:
        """Kills a stalled engine. It counts ticks and not clock time, so time spent suspended doesn't count."""
        while not self._leaving.wait(_TICK):
            self._kill_if_files_changed()
            self.silence = self.silence + _TICK if self._sinks else 0
            if 0 < self._patience < self.silence:
                self.stall(self._patience)

    def stall(self, seconds: float) -> None:
        self.connection.kill(f"it stalled, with no progress for {seconds:g} s (--stall-timeout sets that limit)")

    def _on_death(self, cause: str) -> None:
        if self._end_all(FinishReason.FAILED, f"The engine stopped: {cause}. The next request starts it again."):
            log.error("The engine stopped: %s", cause)
        self._leaving.set()
        self._loading.put(None)

    def _end_all(self, reason: FinishReason, detail: str) -> bool:
        """Finishes every open request and marks the process dead. False if it was already dead."""
        with self._lock:
            if self.death:
                return False
            self.death, sinks, self._sinks = detail, self._sinks, {}
            for sink, index in sinks.values():
                sink(index, [Finish(reason, detail)])
        return True

    def submit(self, requests: Sequence[tuple[int, Request]], sink: Sink) -> None:
        with self._lock:
            if self.death:
                raise EngineError(self.death)
            self._sinks |= {number: (sink, index) for index, (number, _) in enumerate(requests)}
        self.connection.send(Submit(requests))

    def _await_leaving(self) -> bool:
        """Waits out the step that is under way. False if the process has hung, or the step is too long."""
        deadline = time.monotonic() + _STEP_GRACE
        while not self._leaving.wait(_TICK):
            try:
                self.connection.ask(AskStatus(with_routing=False), _ANSWER_GRACE)
            except (TimeoutError, EngineError):
                return self._leaving.is_set()
            if time.monotonic() > deadline:
                return False
        return True

    def close(self) -> None:
        """Open replies end at once, and the process gets a while to save its conversations.

        If a signal interrupts the wait, the process goes on saving, and a second call waits again.
        """
        self._kill_if_files_changed()
        self._end_all(FinishReason.CANCELLED, _CLOSED)
        self.connection.send(Shutdown())
        deadline = time.monotonic() + _CLOSING_GRACE
        is_leaving = self._await_leaving() if self._saves else self._leaving.wait(_ANSWER_GRACE)
        if is_leaving:
            self.connection.wait(deadline - time.monotonic())
        self.connection.kill("the model was closed")
