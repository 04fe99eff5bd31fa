"""One life of a child process that answers questions."""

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
        self.reported: StrataError | None = None  # by the child, as it left
        self.death: str | None = None
        self._receive, self._on_death = receive, on_death
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._answers: dict[int, Future[Any]] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for message in self._child.channel:
            if isinstance(message, Answer):
                self._answers.pop(message.number, Future()).set_result(message.value)
            elif isinstance(message, Log):
                log.log(message.level, "%s", message.text)
            elif isinstance(message, StrataError):
                self.reported = message
            else:
                self._receive(message)
        cause = self._child.cause_of_death()
        self._die(str(self.reported).rstrip(".") if self.reported else cause)

    def _die(self, cause: str) -> None:
        with self._lock:
            if self.death:
                return
            self.death, answers, self._answers = cause, self._answers, {}
        self._on_death(cause)
        for answer in list(answers.values()):
            answer.set_exception(EngineError(cause))

    def ask(self, question: object, seconds: float | None) -> Any:
        """Raises TimeoutError if the answer is late, and EngineError if the child has died."""
        number, answer = next(self._numbers), Future[Any]()
        with self._lock:
            if self.death:
                raise EngineError(self.death)
            self._answers[number] = answer
        self.send(Query(number, question))
        try:
            value = answer.result(seconds)
        finally:
            self._answers.pop(number, None)
        if isinstance(value, StrataError):
            raise value
        return value

    def wait(self, seconds: float) -> None:
        """For the child to leave."""
        if threading.current_thread() is not self._listener:
            self._listener.join(seconds)

    def kill(self, cause: str) -> None:
        """Whoever waits hears of it first: a process that is stuck in a driver may take long to go."""
        self._die(cause)
        self._child.kill()
