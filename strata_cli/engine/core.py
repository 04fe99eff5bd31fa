"""The model's process. One thread owns the llama context, and loops: obey, schedule, run, report."""

import logging
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from strata_cli.base.child import Channel, connect_to_parent, leave, or_leave
from strata_cli.base.errors import RequestError
from strata_cli.base.text import printable
from strata_cli.engine.types.messages import (
    Answer,
    AskStatus,
    Cancel,
    Events,
    Leaving,
    Loading,
    Log,
    Query,
    Shutdown,
    Status,
    Submit,
)

if TYPE_CHECKING:
    from strata_cli.engine.batcher import Batcher


class Command(NamedTuple):
    message: Submit | Cancel | Shutdown
    received_at: float  # by time.perf_counter. It may then wait for a long step to end.


_GATHER_SECONDS = 0.002
_PULSE_SECONDS = 0.2  # with nothing to report, an empty message shows that the engine is making progress
_POLL_SECONDS = 0.005
_TIDY_SECONDS = 0.5
_IDLE_SECONDS, _LONG_IDLE_SECONDS = 2, 120  # before saving what has grown much, and before saving the rest
_PICTURE_THREADS = 2  # a decoded picture can take hundreds of megabytes


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _status(batcher: "Batcher", *, with_routing: bool) -> Status:
    return Status(
        running=len(batcher.scheduler.running),
        waiting=len(batcher.scheduler.waiting),
        cells_used=batcher.store.cells_used,
        prefix_ram_bytes=batcher.store.offloader.ram_used,
        saved_bytes=batcher.disk.size if batcher.disk else 0,
        resident_bytes=psutil.Process().memory_info().rss,
        peak_bytes=_peak_memory(),
        tokens_computed=batcher.runner.tokens_computed,
        tokens_written=batcher.runner.tokens_written,
        tiers=batcher.model.tiers.counters(),
        routing=batcher.model.tiers.routing() if with_routing else None,
    )


def _answer_queries(parent: Channel, batcher: "Batcher", queries: "queue.SimpleQueue[Query]") -> None:
    def split_picture(query: Query) -> None:
        projector = batcher.model.projector
        try:
            parent.send(Answer(query.number, projector and projector.tokens(query.question)))
        except RequestError as error:
            parent.send(Answer(query.number, error))

    pictures = ThreadPoolExecutor(_PICTURE_THREADS)
    while query := queries.get():
        if isinstance(query.question, AskStatus):
            parent.send(Answer(query.number, _status(batcher, with_routing=query.question.with_routing)))
        else:
            pictures.submit(or_leave, parent, partial(split_picture, query))


class Core:
    def __init__(self, parent: Channel, batcher: "Batcher", commands: "queue.SimpleQueue[Command]") -> None:
        self._parent, self._batcher, self._commands = parent, batcher, commands
        self._reported_at = self._tidied_at = 0.0

    def run(self) -> None:
        batcher = self._batcher
        while True:
            if batcher.idle:
                self._obey(self._await_command())
                time.sleep(_GATHER_SECONDS)  # lets requests that were sent together start together
            while not self._commands.empty():
                self._obey(self._commands.get())
            self._tidy()
            batcher.admit()
            self._report(progressed=False)
            if batcher.scheduler.running:
                progressed = batcher.step()
                batcher.model.tiers.save_profile()
                self._report(progressed=progressed)
            elif batcher.scheduler.waiting:
                time.sleep(_POLL_SECONDS)  # for a grammar, which another thread is compiling

    def _tidy(self) -> None:
        if time.monotonic() - self._tidied_at >= _TIDY_SECONDS:
            self._batcher.tidy()
            self._tidied_at = time.monotonic()

    def _report(self, *, progressed: bool) -> None:
        events, now = self._batcher.take_events(), time.monotonic()
        if events or (progressed and now - self._reported_at > _PULSE_SECONDS):
            self._parent.send(Events(events))
            self._reported_at = now

    def _obey(self, command: Command) -> None:
        message = command.message
        if isinstance(message, Shutdown):
            self._shut_down()
        elif isinstance(message, Cancel):
            self._batcher.cancel(message.numbers)
        else:
            self._batcher.submit(message.requests, command.received_at)

    def _await_command(self) -> Command:
        """While it waits, it saves conversations and keeps up with deletions."""
        idle_since, saves_due = time.monotonic(), [_IDLE_SECONDS, _LONG_IDLE_SECONDS]
        while True:
            with suppress(queue.Empty):
                return self._commands.get(timeout=_TIDY_SECONDS)
            self._tidy()
            self._batcher.model.grammars.warm_up()  # now, while there is no reply for it to hold up
            if saves_due and time.monotonic() - idle_since >= saves_due[0]:
                self._save(thorough=saves_due.pop(0) == _LONG_IDLE_SECONDS, gives_way=True)

    def _save(self, *, thorough: bool, gives_way: bool) -> None:
        self._batcher.model.tiers.save_profile(now=True)
        disk, saves = self._batcher.disk, self._batcher.store.offloader.save_to_disk(thorough=thorough)
        while disk and not (gives_way and not self._commands.empty()):
            if disk.wait(_POLL_SECONDS) and not next(saves, False):  # one at a time, since each holds a copy in RAM
                return

    def _shut_down(self) -> None:
        self._parent.send(Leaving())
        self._batcher.cancel(frozenset(task.sequence.number for task in self._batcher.scheduler.running))
        self._batcher.tidy()
        self._save(thorough=True, gives_way=False)
        leave()


class _ToParent(logging.Handler):
    def __init__(self, parent: Channel) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(Log(record.levelno, printable(record.getMessage())))


def main() -> None:
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    queries: queue.SimpleQueue[Query] = queue.SimpleQueue()

    def receive(message: Any) -> None:
        if isinstance(message, Query):
            queries.put(message)
        else:
            commands.put(Command(message, time.perf_counter()))

    parent = connect_to_parent(receive)
    log = logging.getLogger("strata")
    log.addHandler(_ToParent(parent))
    log.setLevel(logging.INFO)

    def serve() -> None:
        # Imported only now: it takes a while, and by now a killed parent takes this process with it.
        from strata_cli.engine.batcher import Batcher
        from strata_cli.llama.model import Model

        spec = commands.get().message
        batcher = Batcher(Model(spec, lambda done: parent.send(Loading(done))), spec)
        answering = partial(_answer_queries, parent, batcher, queries)
        threading.Thread(target=or_leave, args=(parent, answering), daemon=True).start()
        parent.send(batcher.model.info())
        Core(parent, batcher, commands).run()

    or_leave(parent, serve)


if __name__ == "__main__":
    main()
