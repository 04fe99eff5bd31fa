"""Which model the server has loaded, and whose turn it is.

One model is in memory at a time, and a request holds a ticket for it from before its prompt is tokenized until its
reply ends. The model changes only while nobody holds one, so no reply can come from the wrong model. A model whose pack
or files have changed is stale: it takes no more requests, and the next one loads what is on disk now.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from strata_cli.base.code_digest import code_on_disk, running_code
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import ChatModel
from strata_cli.packs.manifest import Pack
from strata_cli.packs.names import UnavailableModelError
from strata_cli.planning.spec import ModelInfo, ModelSpec
from strata_cli.server.activity import LoadingReporter
from strata_cli.server.errors import ApiError
from strata_cli.server.log_output import log

_POLL_SECONDS = 0.25  # on Windows, only a wait that times out lets Ctrl+C through


class ModelSource(Protocol):
    first: str
    options: EngineOptions  # the server's

    def names(self) -> list[str]: ...

    def resolve(self, text: str) -> str | None:
        """None if the name means nothing here. Raises UnavailableModelError if it means a model that can't answer."""

    def pack(self, name: str) -> Pack:
        """`name` is one that `names` or `resolve` gave."""

    def spec(self, pack: Pack) -> ModelSpec:
        """How the pack would be loaded as the chat model."""

    def has_changed(self, model: ChatModel) -> bool:
        """Whether its pack or its files are no longer the ones that it was loaded from."""

    def opener(self, name: str, context: int) -> Callable[[Reporter], ChatModel]:
        """Raises StrataError for whatever can be known to be wrong without loading."""


@dataclass(frozen=True)
class SwapPolicy:
    """How long a newly loaded model is safe from requests for others. It keeps two clients from thrashing."""

    least_seconds: float = 10
    loads: float = 4  # so that at most a fifth of the time goes to loading
    pause_seconds: tuple[float, float] = (1, 10)  # bounds on the wait for a client's next request, once all are done

    def seconds(self, load_seconds: float) -> float:
        return max(self.least_seconds, self.loads * load_seconds)

    def pause(self, load_seconds: float) -> float:
        return min(max(load_seconds, self.pause_seconds[0]), self.pause_seconds[1])


@dataclass(frozen=True)
class ModelRecord:
    """What is known of a model that has been loaded. It outlasts the model, so that a probe needn't wake it."""

    name: str
    spec: ModelSpec
    info: ModelInfo
    template: str


@dataclass(eq=False)
class Ticket:
    name: str | None  # None is whichever model is current
    context: int = 0  # the least that will do
    granted: Future[ChatModel] = field(default_factory=Future)


def _status_of_failed_load(error: Exception) -> int:
    """Clients retry a 500, so a failure that would repeat gets another status."""
    if isinstance(error, UnavailableModelError):
        return 404
    return 400 if isinstance(error, StrataError) and not isinstance(error, EngineError) else 500


class Host:
    """`run` does the loading and unloading. The other methods are for any thread, and never wait for it."""

    def __init__(
        self, source: ModelSource, reporter: Reporter, idle_seconds: float = 0, swap_policy: SwapPolicy = SwapPolicy()
    ) -> None:
        self.name = source.first
        self.model: ChatModel | None = None
        self.records: dict[str, ModelRecord] = {}
        self.reporter = LoadingReporter(reporter)
        self.loads = 0
        self.closing = False
        self.failed: set[str] = set()  # the packs whose last load failed
        self.source, self._idle_seconds, self._swap_policy = source, idle_seconds, swap_policy
        self._changed = threading.Condition()
        self._waiting: list[Ticket] = []
        self._holders: set[Ticket] = set()
        self._change: str | None = "loading"
        self._contexts: dict[str, int] = {}
        self._load_seconds = self._safe_until = self._used_at = 0.0
        self._past_restarts = 0
        self._is_dismissed = False  # a client has asked for the model to be unloaded
        self._stale: ChatModel | None = None
        self._saving: ChatModel | None = None  # it has been unloaded, and is still saving its conversations

    @property
    def state(self) -> str:
        """The engine's own, or else "loading", "unloading" or "unloaded"."""
        with self._changed:
            return self._change or (self.model.engine.state if self.model else "unloaded")

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def restarts(self) -> int:
        with self._changed:
            return self._past_restarts + (self.model.engine.restarts if self.model else 0)

    def state_of(self, name: str) -> Literal["loaded", "loading", "unloaded"]:
        with self._changed:
            if name == self.name and self.model and not self._change:
                return "loaded"
            is_awaited = any((ticket.name or self.name) == name for ticket in self._waiting)
            return "loading" if is_awaited or (name == self.name and not self.loads) else "unloaded"

    @property
    def seconds_until_idle(self) -> float | None:
        """None if the model is never unloaded for being idle."""
        idle_for = 0 if self._holders else time.monotonic() - self._used_at
        return self._idle_seconds - idle_for if self._idle_seconds else None

    def dismiss(self, name: str) -> None:
        """If that model is loaded, it is unloaded once no request holds it or waits."""
        with self._changed:
            self._is_dismissed |= name == self.name and self.model is not None
            self._changed.notify()

    def names(self) -> list[str]:
        """The current one first. It reads the disk."""
        return sorted(self.source.names(), key=lambda name: name != self.name)

    def resolve(self, text: str) -> str | None:
        """The pack to `ask` for. It reads the disk, and notices there if the loaded model has become stale."""
        self._check_files()
        return self.source.resolve(text)

    def _check_files(self) -> None:
        model = self.model
        if model and model is not self._stale and self.source.has_changed(model):
            with self._changed:
                if model is self.model:
                    self._stale = model

    @property
    def _is_usable(self) -> bool:
        return self.model is not None and self.model is not self._stale

    def ask(self, name: str | None, context: int = 0) -> Ticket:
        """Whatever becomes of the ticket, pass it to `leave`."""
        ticket = Ticket(name, context)
        ticket.granted.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(ticket)
            self._admit()
        return ticket

    def share(self) -> Ticket:
        """One more hold on the loaded model, for a caller that has one."""
        with self._changed:
            self._holders.add(ticket := Ticket(self.name))
        return ticket

    def leave(self, ticket: Ticket) -> None:
        with self._changed:
            if ticket in self._holders:
                self._holders.remove(ticket)
                self._used_at = time.monotonic()
            elif ticket in self._waiting:
                self._waiting.remove(ticket)
            self._admit()

    def _fits(self, ticket: Ticket) -> bool:
        if not self._is_usable or ticket.name not in (None, self.name):
            return False
        return ticket.context <= max(self.records[self.name].info.plan.context, self._contexts.get(self.name, 0))

    def _admit(self, *, just_loaded: bool = False) -> None:
        fitting = [ticket for ticket in self._waiting if self._fits(ticket)]
        has_rivals = len(fitting) < len(self._waiting)
        if self.closing:
            self._refuse(list(self._waiting), ApiError(503, "The server is shutting down."))
        elif self.model and not self._change and (just_loaded or not has_rivals or time.monotonic() < self._safe_until):
            for ticket in fitting:
                self._waiting.remove(ticket)
                self._holders.add(ticket)
                ticket.granted.set_result(self.model)
        if self._waiting or self.closing:
            self._changed.notify()

    def _refuse(self, tickets: list[Ticket], error: ApiError) -> None:
        for ticket in tickets:
            self._waiting.remove(ticket)
            ticket.granted.set_exception(error)

    def run(self, on_loaded: Callable[[ModelRecord], None] = lambda record: None) -> None:
        """Until `stop`, or an exception such as Ctrl+C's. Raises StrataError if the first model won't load."""
        try:
            self._load(self.name, 0, on_loaded)
            with self._changed:
                self._safe_until = 0  # nobody asked for it, so it has no turn to keep
            while not self.closing:
                self._check_files()
                self._note_restart(on_loaded)
                with self._changed:
                    self._changed.wait_for(lambda: self.closing or self._due_change(), _POLL_SECONDS)
                    self._change = change = self._due_change()
                    wanted = next((ticket for ticket in self._waiting if not self._fits(ticket)), None)
                if change and wanted:
                    self._switch(wanted, on_loaded)
                elif change:
                    if self._is_usable and not self._is_dismissed:
                        log.info("Idle for %g s: the next request loads %s again", self._idle_seconds, self.name)
                    self._unload()
                    self._settle()
        finally:
            self.stop()
            self._change = "unloading"
            self._unload()

    def _note_restart(self, on_loaded: Callable[[ModelRecord], None]) -> None:
        """An engine that has started again may have found room for another context."""
        record = self.records[self.name]
        if self.model and (info := self.model.engine.info) is not record.info:
            self.records[self.name] = replace(record, info=info)
            on_loaded(self.records[self.name])

    def stop(self) -> None:
        with self._changed:
            self.closing = True
            self._admit()

    def _due_change(self) -> str | None:
        now = time.monotonic()
        if self._holders:
            return None
        if self._waiting:
            turn_ends = min(self._safe_until, self._used_at + self._swap_policy.pause(self._load_seconds))
            return "loading" if not self._is_usable or now >= turn_ends else None
        is_idle = 0 < self._idle_seconds <= now - self._used_at
        return "unloading" if self.model and (is_idle or self._is_dismissed or not self._is_usable) else None

    def _settle(self, *, just_loaded: bool = False) -> None:
        with self._changed:
            self._change = None
            self._admit(just_loaded=just_loaded)

    def _switch(self, wanted: Ticket, on_loaded: Callable[[ModelRecord], None]) -> None:
        name = wanted.name or self.name
        if code_on_disk() != running_code():  # the model's process will run the new code, and this one the old
            log.warning("Strata has been updated since this server started. Run `strata stop`, and start it again.")
        try:
            self._load(name, wanted.context, on_loaded)
        except Exception as error:
            log.error("Can't load %s: %s", name, error, exc_info=not isinstance(error, StrataError | OSError))
            with self._changed:
                self.failed.add(name)
                alike = [t for t in self._waiting if (t.name, t.context) == (wanted.name, wanted.context)]
                self._refuse(alike, ApiError(_status_of_failed_load(error), f"Can't load {name}: {error}"))
            self._settle()

    def _load(self, name: str, context: int, on_loaded: Callable[[ModelRecord], None]) -> None:
        context, began = max(context, self._contexts.get(name, 0)), time.monotonic()
        open_model = self.source.opener(name, context)  # first, so that a damaged pack doesn't cost the loaded one
        self._unload()
        model = open_model(self.reporter)
        with self._changed:
            self.records[name] = ModelRecord(name, model.engine.spec, model.engine.info, model.template_source)
            self.name, self.model, self.loads, self._contexts[name] = name, model, self.loads + 1, context
            self._used_at = time.monotonic()
            self.failed.discard(name)
            self._load_seconds = self._used_at - began
            self._safe_until = self._used_at + self._swap_policy.seconds(self._load_seconds)
        on_loaded(self.records[name])
        self._settle(just_loaded=True)

    def _unload(self) -> None:
        """If a signal interrupts it, the next call goes on waiting for the conversations to be saved."""
        with self._changed:
            if self.model and not self._is_usable:
                log.warning("The pack %s, or a file of it, has changed or gone since it was loaded", self.name)
            self._past_restarts, self._saving = self.restarts, self.model or self._saving
            self.model, self._stale, self._is_dismissed = None, None, False
        if self._saving:
            with self.reporter.task(f"Unloading {self._saving.name}"):
                self._saving.close()
            self._saving = None
