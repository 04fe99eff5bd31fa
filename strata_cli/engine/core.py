"""The model's process. One thread owns the llama context and steps; another tokenizes, so that it never waits."""

import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psutil

from strata_cli.base.child import Channel, connect_to_parent, leave
from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.pictures import Picture
from strata_cli.engine.types.messages import (
    Answer,
    AskStatus,
    Cancel,
    Detokenize,
    Events,
    Loading,
    Seam,
    Status,
    Submit,
    Tokenize,
)

if TYPE_CHECKING:
    from strata_cli.engine.batcher import Batcher
    from strata_cli.llama.model import Model

_GATHER_SECONDS = 0.002


def _tokenize(model: "Model", query: Tokenize) -> list[int]:
    vocabulary, tokens, continuing = model.vocabulary, [], False
    for part in query.parts:
        if isinstance(part, Picture):
            if not model.projector:
                raise RequestError("This model can't see pictures. Send text only, or load it with --mmproj.")
            tokens += model.projector.tokens(part)
        elif isinstance(part, str):
            tokens += vocabulary.encode(part, continuing=continuing)
        continuing = part is Seam.SEAM
    if (
        query.add_bos
        and (vocabulary.wants_bos or not tokens)
        and vocabulary.bos >= 0
        and tokens[:1] != [vocabulary.bos]
    ):
        tokens.insert(0, vocabulary.bos)
    return tokens


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Worker:
    def __init__(self, parent: Channel, batcher: "Batcher") -> None:
        self._parent, self._model, self._batcher = parent, batcher.model, batcher

    def _answer(self, query: Tokenize | Detokenize | AskStatus) -> object:
        model, scheduler = self._model, self._batcher.scheduler
        if isinstance(query, Tokenize):
            return _tokenize(model, query)
        if isinstance(query, Detokenize):
            return model.vocabulary.detokenize(query.tokens)
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cells_used=scheduler.store.cells_used,
            parked_bytes=scheduler.store.ram_used,
            resident_bytes=psutil.Process().memory_info().rss,
            peak_bytes=_peak_memory(),
            tokens_computed=self._batcher.runner.tokens_computed,
            tokens_written=self._batcher.runner.tokens_written,
            tiers=model.tiers.counters(),
            routing=model.tiers.routing() if query.with_routing else None,
        )

    def answer_queries(self, queries: "queue.SimpleQueue[Any]") -> None:
        while True:
            query = queries.get()
            try:
                value = self._answer(query)
            except StrataError as error:
                value = error
            self._parent.send(Answer(query.number, value))

    def _obey(self, command: Submit | Cancel) -> None:
        if isinstance(command, Cancel):
            self._batcher.cancel(command.numbers)
            return
        for number, request in command.requests:
            self._batcher.submit(number, request)

    def _send_events(self) -> None:
        if events := self._batcher.take_events():
            self._parent.send(Events(events))

    def run(self, commands: "queue.SimpleQueue[Any]") -> None:
        scheduler = self._batcher.scheduler
        while True:
            if not (scheduler.running or scheduler.waiting):
                self._obey(commands.get())
                time.sleep(_GATHER_SECONDS)  # lets requests that were sent together start together
            while not commands.empty():
                self._obey(commands.get())
            scheduler.admit()
            self._send_events()
            if scheduler.running:
                self._batcher.step()
                if not scheduler.running:  # before the reply ends, since a one-off command exits then
                    self._model.tiers.save_profile()
                self._send_events()


def _or_leave(parent: Channel, work: Callable[[], None]) -> None:
    """Any thread's failure ends the process, which the supervisor reports to every open request."""
    try:
        work()
    except StrataError as error:
        parent.send(error)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    leave(1)


def main() -> None:
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    queries: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent = connect_to_parent(
        lambda m: (queries if isinstance(m, Tokenize | Detokenize | AskStatus) else commands).put(m)
    )

    def serve() -> None:
        # Imported only now: it takes a while, and by now a killed parent takes this process with it.
        from strata_cli.engine.batcher import Batcher
        from strata_cli.llama.model import Model

        spec = commands.get()
        model = Model(spec, lambda done: parent.send(Loading(done)))
        worker = Worker(parent, Batcher(model, spec))
        threading.Thread(target=_or_leave, args=(parent, lambda: worker.answer_queries(queries)), daemon=True).start()
        parent.send(model.info())
        worker.run(commands)

    _or_leave(parent, serve)


if __name__ == "__main__":
    main()
