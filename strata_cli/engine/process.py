"""One life of the model's process: it is started, watched for stalls, and ends every open request as it goes."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from strata_cli.base.errors import EngineError
from strata_cli.base.progress import Reporter
from strata_cli.engine.connection import Connection, log
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.messages import Events, Leaving, Loading, Shutdown, Submit
from strata_cli.engine.types.request import Request
from strata_cli.llama.parent.gpu_records import record_crash
from strata_cli.planning.spec import ModelInfo, ModelSpec

# Gets a request's index among those submitted with it, and its new events. Called on a thread of the engine's.
Sink = Callable[[int, list[Event]], None]

_TICK = 0.25  # seconds, as are the rest
_LEAST_LOADING_PATIENCE = 600
_STEP_GRACE, _SAVING_GRACE = 3, 60  # at shutdown


class SelfCheckCrashError(EngineError):
    """The GPU's self-check took the process with it. That is on record, so a next start leaves its engine out."""


class EngineProcess:
    def __init__(self, spec: ModelSpec, reporter: Reporter) -> None:
        self.death: str | None = None
        self.silence = 0.0  # seconds for which requests have been open with no progress
        self._patience = spec.options.stall_timeout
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

    def _deliver(self, message: Events) -> None:
        with self._lock:
            for number, events in message.by_request:
                if (
                    found := self._sinks.pop(number, None)
                    if isinstance(events[-1], Finish)
                    else self._sinks.get(number)
                ):
                    found[0](found[1], events)

    def _watch(self) -> None:
        """It counts ticks, so that time in which this process was suspended is not held against the engine."""
        while not self._leaving.wait(_TICK):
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
        """False if that has been done before."""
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

    def close(self) -> None:
        """Open replies end at once. The process gets a while to save its conversations, unless it is in a long step."""
        self._end_all(FinishReason.CANCELLED, "The model was closed.")
        try:
            self.connection.send(Shutdown())
            if self._leaving.wait(_STEP_GRACE):
                self.connection.wait(_SAVING_GRACE)
        finally:
            self.connection.kill("the model was closed")
