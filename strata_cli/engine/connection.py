"""A child process that answers queries, from its start to its exit. A restart makes a new Connection."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from strata_cli.base.child import Child
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.engine.types.messages import Answer, Log, Query

log = logging.getLogger("strata")
log.addHandler(logging.NullHandler())  # or warnings would be printed over a chat

NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1"}  # for a child that needs none: its context would take VRAM from the experts
UNRESPONSIVE_SECONDS = 5  # a child that leaves a ping or a status query unanswered this long counts as stalled


class Connection:
    """`receive` gets every message but the answers and the log, and `on_death` the cause, on a thread of its own."""

    def __init__(
        self,
        module: str,
        receive: Callable[[Any], None],
        on_death: Callable[[str], None] = lambda _: None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._child = Child(module, environment)
        self.pid, self.send = self._child.pid, self._child.channel.send
        self.reported: StrataError | None = None  # the error that the child sent before it exited
        self.death: str | None = None
        self._receive, self._on_death = receive, on_death
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._answers: dict[int, Future[Any]] = {}
        self._ended = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for message in self._child.channel:
            if isinstance(message, Answer):
                self._settle(message)
            elif isinstance(message, Log):
                log.log(message.level, "%s", message.text)
            elif isinstance(message, StrataError):
                self.reported = message
            else:
                self._receive(message)
        cause = self._child.cause_of_death()
        self._die(str(self.reported).rstrip(".") if self.reported else cause)
        self._ended.set()

    def _settle(self, message: Answer) -> None:
        with self._lock:
            answer = self._answers.pop(message.number, None)
        if answer and isinstance(message.value, StrataError):
            answer.set_exception(message.value)
        elif answer:
            answer.set_result(message.value)

    def _die(self, cause: str) -> None:
        with self._lock:
            if self.death:
                return
            self.death, answers, self._answers = cause, self._answers, {}
        self._on_death(cause)
        for answer in answers.values():
            answer.set_exception(EngineError(cause))

    def start_asking(self, question: object) -> Future[Any]:
        """The future raises EngineError if the child dies first."""
        number, answer = next(self._numbers), Future[Any]()
        answer.set_running_or_notify_cancel()  # the answer comes whether or not anyone still waits for it
        with self._lock:
            if self.death:
                answer.set_exception(EngineError(self.death))
                return answer
            self._answers[number] = answer
        self.send(Query(number, question))
        return answer

    def ask(self, question: object, seconds: float | None) -> Any:
        """Raises TimeoutError if the answer is late, and EngineError if the child has died."""
        return self.start_asking(question).result(seconds)

    def wait(self, seconds: float) -> None:
        """Waits up to `seconds` for the child to exit."""
        # Not Thread.join: once a signal has interrupted that, Python 3.11 takes the thread for ended.
        if threading.current_thread() is not self._listener:
            self._ended.wait(seconds)

    def kill(self, cause: str) -> None:
        """Fails the open queries before it kills: a process that is stuck in a driver may take long to exit."""
        self._die(cause)
        self._child.kill()
