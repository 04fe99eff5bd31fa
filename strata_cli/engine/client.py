"""The model's process, seen from outside.

ggml aborts its process on a GPU, RPC or mapped-file error. Here that fails the open requests with the reason, and
the next request starts the model again.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from strata_cli.base.child import Child
from strata_cli.base.errors import ContextOverflowError, EngineError, RequestError, StrataError
from strata_cli.base.progress import Reporter
from strata_cli.base.text import encodable
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.messages import (
    Answer,
    AskStatus,
    Cancel,
    Detokenize,
    Events,
    Loading,
    PromptPart,
    Status,
    Submit,
    Tokenize,
)
from strata_cli.engine.types.request import Request
from strata_cli.planning.spec import ModelInfo, ModelSpec

# Gets a request's index among those submitted with it, and its new events. Called on the supervisor's own thread.
Sink = Callable[[int, list[Event]], None]

_ALWAYS_COUNTED_CHARACTERS = 2 * 10**6


class _Run:
    """One life of the process."""

    def __init__(self, spec: ModelSpec, reporter: Reporter) -> None:
        self.child = Child("strata_cli.engine.core")
        self.death: str | None = None
        self._ending = FinishReason.FAILED
        self._lock = threading.Lock()
        self._sinks: dict[int, tuple[Sink, int]] = {}
        self._answers: dict[int, Future[Any]] = {}
        messages = iter(self.child.channel)
        try:
            self.child.channel.send(spec)
            self.info = self._await_loading(spec, messages, reporter)
        except BaseException:
            self.child.kill()
            raise
        self._listener = threading.Thread(target=self._listen, args=(messages,), daemon=True)
        self._listener.start()

    def _await_loading(self, spec: ModelSpec, messages: Iterator[Any], reporter: Reporter) -> ModelInfo:
        with reporter.task(f"Loading {spec.name}", 1) as update:
            for message in messages:
                if isinstance(message, StrataError):
                    raise message
                if isinstance(message, ModelInfo):
                    return message
                if isinstance(message, Loading):
                    update(message.done)
        raise EngineError(
            f"The engine stopped while loading {spec.name}: {self.child.cause_of_death()}.\nRun `strata doctor`."
        )

    def _listen(self, messages: Iterator[Any]) -> None:
        reported = None
        for message in messages:
            if isinstance(message, Events):
                for number, events in message.by_request:
                    sink, index = self._sinks.pop(number) if isinstance(events[-1], Finish) else self._sinks[number]
                    sink(index, events)
            elif isinstance(message, Answer):
                self._answers.pop(message.number).set_result(message.value)
            else:
                reported = str(message).rstrip(".")
        cause = self.child.cause_of_death()
        with self._lock:
            self.death = self.death or f"The engine stopped: {reported or cause}. The next request starts it again."
        for sink, index in self._sinks.values():
            sink(index, [Finish(self._ending, self.death)])
        for answer in self._answers.values():
            answer.set_result(EngineError(self.death))

    def submit(self, requests: Sequence[tuple[int, Request]], sink: Sink) -> None:
        with self._lock:
            if self.death:
                raise EngineError(self.death)
            self._sinks |= {number: (sink, index) for index, (number, _) in enumerate(requests)}
        self.child.channel.send(Submit(requests))

    def ask(self, query: Tokenize | Detokenize | AskStatus) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            if self.death:
                raise EngineError(self.death)
            self._answers[query.number] = answer
        self.child.channel.send(query)
        if isinstance(value := answer.result(), StrataError):
            raise value
        return value

    def close(self) -> None:
        with self._lock:
            if not self.death:
                self.death, self._ending = "The model was closed.", FinishReason.CANCELLED
        self.child.kill()
        if threading.current_thread() is not self._listener:
            self._listener.join(5)


class Engine:
    """Safe to use from several threads. Any call but `cancel` and `status` may block while the model loads again."""

    def __init__(self, spec: ModelSpec, reporter: Reporter | None = None) -> None:
        self.spec = spec
        self.restarts = 0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        self._run = _Run(spec, reporter or Reporter())

    @property
    def info(self) -> ModelInfo:
        return self._run.info

    @property
    def pid(self) -> int | None:
        return None if self._run.death else self._run.child.pid

    def _live(self) -> _Run:
        with self._lock:
            if self._run.death and not self._closed:
                self._run = _Run(self.spec, Reporter())
                self.restarts += 1
                if self._closed:
                    self._run.close()
            return self._run

    def _ask(self, query: Tokenize | Detokenize) -> Any:
        with suppress(EngineError):  # it may have died a moment ago, unnoticed
            return self._live().ask(query)
        return self._live().ask(query)

    def tokenize(self, parts: Sequence[PromptPart], *, add_bos: bool = True) -> list[int]:
        """Text that spells a special token becomes that token, unless a seam runs through it."""
        characters, context = sum(len(part) for part in parts if isinstance(part, str)), self.info.plan.context
        if characters > _ALWAYS_COUNTED_CHARACTERS + 16 * context:
            raise ContextOverflowError(characters // 4, context)  # an estimate: counting would hold up other requests
        parts = [encodable(part) if isinstance(part, str) else part for part in parts]
        return list(self._ask(Tokenize(next(self._numbers), parts, add_bos)))

    def detokenize(self, tokens: Sequence[int]) -> str:
        self.check_tokens(tokens)
        return str(self._ask(Detokenize(next(self._numbers), tokens)))

    def check_tokens(self, tokens: Sequence[int]) -> None:
        size = self.info.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"Token ids must be from 0 to {size - 1:,} for this model.")

    def check(self, request: Request) -> None:
        """Raises what would make the request fail, so that it can be refused before anything is sent."""
        if len(request.prompt) >= self.info.plan.context:
            raise ContextOverflowError(len(request.prompt), self.info.plan.context)
        self.check_tokens(list(request.sampling.logit_bias))
        self.check_tokens([token for token in request.prompt if token >= 0] if request.pictures else request.prompt)

    def submit(self, requests: Sequence[Request], sink: Sink) -> list[int]:
        """Returns a number for each request, to cancel it by."""
        for request in requests:
            self.check(request)
        numbers = [next(self._numbers) for _ in requests]
        self._live().submit(list(zip(numbers, requests, strict=True)), sink)
        return numbers

    def cancel(self, *numbers: int) -> None:
        self._run.child.channel.send(Cancel(frozenset(numbers)))

    def status(self, *, with_routing: bool = False) -> Status | None:
        """None while the process is down."""
        try:
            status: Status = self._run.ask(AskStatus(next(self._numbers), with_routing))
        except EngineError:
            return None
        return status

    def close(self) -> None:
        self._closed = True
        self._run.close()
