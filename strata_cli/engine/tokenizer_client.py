"""The tokenizer's process, seen from outside. It is started again if it has died."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.engine.connection import Connection
from strata_cli.engine.types.messages import Detokenize, Tokenize

_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1"}  # a context on the card would take VRAM from the experts


class TokenizerClient:
    def __init__(self, paths: Sequence[Path], patience: float | None) -> None:
        self._paths, self._patience = paths, patience
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        ready = self._ready = threading.Event()
        self._connection = Connection("strata_cli.engine.tokenizer", lambda _: ready.set(), environment=_NO_GPUS)
        self._connection.send(self._paths)

    def _ask_once(self, question: Tokenize | Detokenize) -> Any:
        with self._lock:
            if self._connection.death and not self._closed:
                self._start()
            connection = self._connection
        try:
            return connection.ask(question, self._patience)
        except TimeoutError:
            connection.kill(cause := f"it stalled, with no answer for {self._patience:g} s")
            raise EngineError(cause) from None

    def ask(self, question: Tokenize | Detokenize) -> Any:
        with suppress(EngineError):  # it may have died a moment ago, or of another request's text
            return self._ask_once(question)
        try:
            return self._ask_once(question)
        except EngineError as error:
            if self._closed:
                raise
            if self._ready.is_set():
                raise RequestError(
                    f"The model's tokenizer fails on this text: {error}. Shorten its longest run."
                ) from None
            raise EngineError(f"The tokenizer could not start: {error}.\nRun `strata doctor`.") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._connection.kill("The model was closed.")
