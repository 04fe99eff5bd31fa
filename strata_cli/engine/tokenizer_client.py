"""The tokenizer's process, seen from outside. It is started again if it has died or hung."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.engine.connection import NO_GPUS, UNRESPONSIVE_SECONDS, Connection
from strata_cli.engine.types.messages import Detokenize, Tokenize

_CLOSED = "The model was closed."
_TICK = 0.25  # seconds, as are the rest
_STARTING_GRACE = 30  # to load the vocabulary, before which it answers no ping
_LEAST_PATIENCE = 120  # for one text, since there are no steps to show its progress by


class _StalledError(EngineError):
    """The process was alive, and took too long over one text."""


class _TokenizerProcess:
    """It answers a ping even while it works on a long text, so an unanswered ping means that it has hung."""

    def __init__(self, paths: Sequence[Path], stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self.ready = threading.Event()
        self.connection = Connection("strata_cli.engine.tokenizer", lambda _: self.ready.set(), environment=NO_GPUS)
        self.connection.send(paths)
        self._ping: tuple[Future[Any], float] | None = None  # its answer, and when it was sent
        self._due_at = time.monotonic() + _STARTING_GRACE

    @property
    def silence(self) -> float:
        """Seconds for which the last ping has gone unanswered, or by which it is late in starting."""
        if self.connection.death:
            return 0
        if not self.ready.is_set():
            return max(0, time.monotonic() - self._due_at)
        ping = self._ping
        return time.monotonic() - ping[1] if ping and not ping[0].done() else 0

    def watch(self) -> None:
        """Pings it, and kills it if it has hung."""
        if self._stall_timeout and self.silence > max(self._stall_timeout, UNRESPONSIVE_SECONDS):
            self.connection.kill(f"it stalled, with no sign of life for {self.silence:.0f} s")
        elif self.ready.is_set() and not self.silence:
            self._ping = self.connection.start_asking(None), time.monotonic()

    def ask(self, question: Tokenize | Detokenize) -> Any:
        answer, waited = self.connection.start_asking(question), 0.0
        while not wait([answer], _TICK).done:
            waited += _TICK
            self.watch()
            if self._stall_timeout and waited > max(self._stall_timeout, _LEAST_PATIENCE) and not answer.done():
                self.connection.kill(cause := f"it stalled, with no answer for {waited:.0f} s")
                raise _StalledError(cause)
        return answer.result()


class TokenizerClient:
    def __init__(self, paths: Sequence[Path], stall_timeout: float) -> None:
        self._paths, self._stall_timeout = paths, stall_timeout
        self._lock = threading.Lock()
        self._one_trial = threading.Lock()
        self._closed = False
        self._shared = _TokenizerProcess(paths, stall_timeout)
        self._trial: _TokenizerProcess | None = None

    @property
    def is_unresponsive(self) -> bool:
        return self._shared.silence > UNRESPONSIVE_SECONDS

    def await_start(self) -> None:
        """Raises nothing: if it has failed, the first question starts it again and reports why."""
        process = self._shared
        while not (process.ready.wait(_TICK) or process.connection.death or process.silence):
            pass

    def watch(self) -> None:
        """Call it now and then, so that a hang is noticed while nothing is being asked."""
        self._shared.watch()

    def _start(self) -> _TokenizerProcess:
        if self._closed:
            raise EngineError(_CLOSED)
        return _TokenizerProcess(self._paths, self._stall_timeout)

    def _live(self) -> _TokenizerProcess:
        with self._lock:
            if self._shared.connection.death:
                self._shared = self._start()
            return self._shared

    def ask(self, question: Tokenize | Detokenize) -> Any:
        for _ in range(2):  # it may have died a moment ago, or of another request's text
            try:
                return self._live().ask(question)
            except _StalledError:
                break
            except EngineError:
                continue
        with self._one_trial:
            return self._ask_alone(question)

    def _ask_alone(self, question: Tokenize | Detokenize) -> Any:
        """Asks a fresh process. If that fails too, this text is the cause, and not another request's."""
        with self._lock:
            trial = self._trial = self._start()
        try:
            return trial.ask(question)
        except EngineError as error:
            if self._closed:
                raise
            if not trial.ready.is_set():
                raise EngineError(f"The tokenizer could not start: {error}.\nRun `strata doctor`.") from None
            raise RequestError(f"The model's tokenizer fails on this text: {error}. Shorten its longest run.") from None
        finally:
            trial.connection.kill("its trial was over")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in (self._shared, self._trial):
            if process:
                process.connection.kill(_CLOSED)
