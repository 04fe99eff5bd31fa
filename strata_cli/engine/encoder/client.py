"""An encoder, seen from a server's event loop.

A request is computed a batch at a time, and requests take turns. So a search's one query waits for a batch of an
indexer's thousands of texts, and a client that leaves costs no more than the batch that is under way.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.engine.connection import NO_GPUS, Connection
from strata_cli.engine.encoder.messages import Compute, EncoderInfo, Frame, Framed, Input
from strata_cli.engine.process import ModelChangedError
from strata_cli.planning.encoder_spec import BATCH_TOKENS, EncoderSpec

MAX_INPUT_CHARACTERS = 10**6
_FRAMED_AT_ONCE = 50_000  # characters, which take about as long as a batch
_MOST_FRAMED_AT_ONCE = 1024  # inputs


@dataclass(frozen=True)
class Encoded:
    rows: NDArray[np.float32]  # one for each input, as the model gave it
    tokens: int  # that were read
    cuts: dict[int, tuple[int, int]]  # by the index of each input that was cut, its tokens before and after


def _runs(sizes: Sequence[int], most_size: int, most_items: int) -> Iterator[slice]:
    """Divides items into consecutive runs within both bounds. One that is larger than `most_size` is alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and (total + size > most_size or index - start == most_items):
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


class EncoderClient:
    """Its process starts with the first request, and again if it has died."""

    def __init__(self, spec: EncoderSpec, has_rivals: Callable[[], bool]) -> None:
        """While `has_rivals` is true, replies are being written, and it computes on one thread."""
        self.spec, self._has_rivals = spec, has_rivals
        self._turn = asyncio.Lock()
        self._connection: Connection | None = None
        self._loading: Future[EncoderInfo] | None = None  # it outlasts a request whose client leaves

    @property
    def is_running(self) -> bool:
        return bool(self._connection and self._loading and self._loading.done() and not self._connection.death)

    async def _await_answer(self, connection: Connection, answer: Future[Any]) -> Any:
        seconds = self.spec.options.stall_timeout
        try:
            return await asyncio.wait_for(asyncio.wrap_future(answer), seconds or None)
        except TimeoutError:
            cause = f"it stalled, with no progress for {seconds:g} s (--stall-timeout sets that limit)"
            await asyncio.to_thread(connection.kill, cause)
        except EngineError:
            if not connection.death:
                raise
        if connection.reported:
            raise RequestError(f"Can't load {self.spec.name}: {connection.reported}")
        raise EngineError(f"{self.spec.name} stopped: {connection.death}. The next request starts it again.")

    async def _live(self) -> tuple[Connection, EncoderInfo]:
        """Call it during a turn."""
        if not (self._connection and self._loading) or self._connection.death:
            if self.spec.has_changed():
                raise ModelChangedError(self.spec.shards.paths[0])
            environment = None if self.spec.on_gpu else NO_GPUS
            self._connection = Connection("strata_cli.engine.encoder.process", lambda _: None, environment=environment)
            self._loading = self._connection.start_asking(self.spec)
        return self._connection, await self._await_answer(self._connection, self._loading)

    async def start(self) -> EncoderInfo:
        async with self._turn:
            return (await self._live())[1]

    async def _ask(self, question: Frame | Compute) -> Any:
        async with self._turn:
            connection, _ = await self._live()
            return await self._await_answer(connection, connection.start_asking(question))

    def _too_long(self, index: int, length: int, *, is_pair: bool) -> RequestError:
        what = f"Document {index}, with the query," if is_pair else f"Input {index}"
        return RequestError(
            f"{what} has {length:,} tokens, and {self.spec.name} takes up to {self.spec.max_tokens:,}. "
            'Split it, or send "truncate": true to have its end cut off.'
        )

    async def _frame(self, inputs: Sequence[Input], query: str | None, cut_to: int | None) -> list[Framed]:
        for index, given in enumerate(inputs):
            if len(given) > MAX_INPUT_CHARACTERS:
                raise RequestError(f"Input {index} is past the limit of {MAX_INPUT_CHARACTERS:,} characters. Split it.")
        framed: list[Framed] = []
        for run in _runs([len(given) + len(query or "") for given in inputs], _FRAMED_AT_ONCE, _MOST_FRAMED_AT_ONCE):
            framed += await self._ask(Frame(inputs[run], query, cut_to))
            for index, each in enumerate(framed[run], run.start):
                if len(each.tokens) > self.spec.max_tokens:
                    raise self._too_long(index, each.whole_length, is_pair=query is not None)
                if not each.tokens:
                    raise RequestError(f"Input {index} has no tokens. Leave it out.")
        return framed

    async def encode(self, inputs: Sequence[Input], query: str | None = None, cut_to: int | None = None) -> Encoded:
        """Every input is checked before any is computed. One that is longer than `cut_to` tokens loses its end."""
        info = await self.start()
        framed = await self._frame(inputs, query, cut_to and min(cut_to, self.spec.max_tokens))
        texts = [each.tokens for each in framed]
        rows = np.empty((len(texts), info.width), np.float32)
        for run in _runs(list(map(len, texts)), BATCH_TOKENS, info.most_texts):
            rows[run] = await self._ask(Compute(texts[run], self._has_rivals()))
        if not np.isfinite(rows).all():
            raise EngineError(f"{self.spec.name} gave values that are not numbers.\nRun `strata models verify`.")
        lengths = enumerate((each.whole_length, len(each.tokens)) for each in framed)
        cuts = {index: (whole, kept) for index, (whole, kept) in lengths if kept < whole}
        return Encoded(rows, sum(map(len, texts)), cuts)

    def close(self) -> None:
        if self._connection:
            self._connection.kill("it was unloaded")
