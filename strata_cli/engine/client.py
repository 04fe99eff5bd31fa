"""The engine, seen from outside.

ggml aborts its process on a GPU, RPC or mapped-file error, and a driver or a drive can hang it. Here either fails the
open requests with the reason, and the next request starts the model again.

Once any of the model's files has changed, the engine refuses all work: its mapped weights may be part old and part new,
and a child that starts again would read the new ones.
"""

import itertools
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from strata_cli.base.cancellation import stop_if_cancelled
from strata_cli.base.errors import ContextOverflowError, EngineError, RequestError
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import Reporter
from strata_cli.base.text import encodable
from strata_cli.engine.connection import UNRESPONSIVE_SECONDS
from strata_cli.engine.process import EngineProcess, ModelChangedError, SelfCheckCrashError, Sink
from strata_cli.engine.tokenizer_client import TokenizerClient
from strata_cli.engine.types.messages import (
    AskStatus,
    Cancel,
    Detokenize,
    PromptPart,
    Seam,
    Status,
    Tokenize,
    Tokenized,
)
from strata_cli.engine.types.request import Request
from strata_cli.planning.spec import ModelInfo, ModelSpec

_ALWAYS_COUNTED_CHARACTERS = 2 * 10**6
_STATUS_SECONDS = 1
_LEAST_PICTURE_PATIENCE = 120  # seconds. Decoding one has no steps to show its progress by.


class Engine:
    """Safe to use from several threads. Only `submit` and pictures wait while the model loads again."""

    def __init__(self, spec: ModelSpec, reporter: Reporter | None = None) -> None:
        self.spec = spec
        self.restarts = 0
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._loading = False
        self._changed_file: Path | None = None
        self._status: Status | None = None
        self._unanswered_since: float | None = None
        stall_timeout = spec.options.stall_timeout
        self._patience = max(stall_timeout, _LEAST_PICTURE_PATIENCE) if stall_timeout else None
        self._tokenizer = TokenizerClient(spec.shards.paths, stall_timeout)
        try:
            self._process = self._start(reporter or Reporter())
        except BaseException:
            self._tokenizer.close()
            raise
        self._tokenizer.await_start()

    def _start(self, reporter: Reporter) -> EngineProcess:
        self._refuse_if_changed()
        try:
            return EngineProcess(self.spec, reporter, self._closed)
        except SelfCheckCrashError:
            return EngineProcess(self.spec, reporter, self._closed)

    def changed_file(self) -> Path | None:
        """A file that has changed since the model was loaded. Once one has, that stands, even if it is put back."""
        self._changed_file = self._changed_file or self.spec.changed_file()
        return self._changed_file

    def _refuse_if_changed(self) -> None:
        if path := self.changed_file():
            raise ModelChangedError(path)

    def _ask_tokenizer(self, question: Tokenize | Detokenize) -> Any:
        stop_if_cancelled()
        self._refuse_if_changed()
        try:
            return self._tokenizer.ask(question)
        finally:
            self._refuse_if_changed()  # it may have started again meanwhile, on the new file

    @property
    def info(self) -> ModelInfo:
        return self._process.info

    @property
    def pid(self) -> int | None:
        return None if self._process.death else self._process.connection.pid

    @property
    def state(self) -> Literal["running", "stalled", "loading", "stopped"]:
        """It is stalled once half of the stall timeout has passed with no progress, or a child doesn't answer."""
        if self._loading:
            return "loading"
        if self._process.death:
            return "stopped"
        asked_at = self._unanswered_since
        unresponsive = asked_at is not None and time.monotonic() - asked_at > UNRESPONSIVE_SECONDS
        makes_no_progress = 0 < self.spec.options.stall_timeout / 2 < self._process.silence
        return "stalled" if unresponsive or makes_no_progress or self._tokenizer.is_unresponsive else "running"

    def _live(self) -> EngineProcess:
        with self._lock:
            if self._process.death and not self._closed.is_set():
                self._restart()
            process = self._process
        self._refuse_if_changed()
        return process

    def _restart(self) -> None:
        self._loading, self._status, self._unanswered_since = True, None, None
        try:
            self._process = self._start(Reporter())
        finally:
            self._loading = False
        self.restarts += 1
        if self._closed.is_set():
            self._process.close()

    def _picture_tokens(self, picture: Picture) -> list[int]:
        if not self.info.sees_pictures:
            raise RequestError("This model can't see pictures. Send text only, or load it with --mmproj.")
        with suppress(EngineError):  # it may have died a moment ago, unnoticed
            return self._ask_projector(picture)
        return self._ask_projector(picture)

    def _ask_projector(self, picture: Picture) -> list[int]:
        stop_if_cancelled()
        process = self._live()
        try:
            return list(process.connection.ask(picture, self._patience))
        except TimeoutError:
            process.stall(self._patience or 0)
        except EngineError:
            pass
        raise EngineError(process.death or "The engine stopped while it read a picture.")

    def _for_tokenizer(self, part: PromptPart) -> str | Seam | list[int]:
        if isinstance(part, Picture):
            return self._picture_tokens(part)
        return encodable(part) if isinstance(part, str) else part

    def locate(self, parts: Sequence[PromptPart], offsets: Sequence[int], *, add_bos: bool = True) -> Tokenized:
        """Tokenizes, and finds the token at each of the ascending `offsets`: characters, with a picture as one."""
        characters, context = sum(len(part) for part in parts if isinstance(part, str)), self.info.plan.context
        if characters > _ALWAYS_COUNTED_CHARACTERS + 16 * context:
            raise ContextOverflowError(characters // 4, context)  # an estimate: counting would take too long
        tokenized: Tokenized = self._ask_tokenizer(Tokenize(list(map(self._for_tokenizer, parts)), add_bos, offsets))
        return tokenized

    def tokenize(self, parts: Sequence[PromptPart], *, add_bos: bool = True) -> list[int]:
        """Text that spells a special token becomes that token, unless a seam runs through it."""
        return self.locate(parts, (), add_bos=add_bos).tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        self.check_tokens(tokens)
        return str(self._ask_tokenizer(Detokenize(tokens)))

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        self.check_tokens(tokens)
        return list(self._ask_tokenizer(Detokenize(tokens, in_pieces=True)))

    def check_tokens(self, tokens: Sequence[int]) -> None:
        size = self.info.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"Token ids must be from 0 to {size - 1:,} for this model.")

    def check(self, request: Request) -> None:
        """Raises what would make the request fail, so that it can be refused before anything is sent."""
        if len(request.prompt) >= self.info.plan.context:
            raise ContextOverflowError(len(request.prompt), self.info.plan.context)
        self.check_tokens([*request.sampling.logit_bias, *request.stop_tokens])
        self.check_tokens([token for token in request.prompt if token >= 0] if request.pictures else request.prompt)

    def submit(self, requests: Sequence[Request], sink: Sink) -> list[int]:
        """Returns a number for each request, to cancel it by."""
        process = self._live()  # first, since a process that starts again may find room for less context
        for request in requests:
            self.check(request)
        numbers = [next(self._numbers) for _ in requests]
        process.submit(list(zip(numbers, requests, strict=True)), sink)
        return numbers

    def cancel(self, *numbers: int) -> None:
        self._process.connection.send(Cancel(frozenset(numbers)))

    def status(self, *, with_routing: bool = False) -> Status | None:
        """None while the process is down. If it doesn't answer at once, the last that it gave."""
        self._tokenizer.watch()
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            self._status = self._process.connection.ask(AskStatus(with_routing), _STATUS_SECONDS)
        except TimeoutError:
            return self._status
        except EngineError:
            self._status = None
        self._unanswered_since = None
        return self._status

    def close(self) -> None:
        """If a signal interrupts it, call it again: the conversations are still being saved."""
        self._closed.set()
        self._tokenizer.close()
        self._process.close()
