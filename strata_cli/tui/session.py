"""One chat and the model that answers in it: loading, replying and saving, with no widget in sight."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.chat.conversation import Turn
from strata_cli.clients.remote import attach
from strata_cli.engine.types.events import Event
from strata_cli.packs.store import Store
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.responder import LocalResponder, Replying, Responder
from strata_cli.sessions.saved_chat import Chat

_SAVE_SECONDS = 0.5


def open_responder(
    reference: str | None, options: EngineOptions, reporter: Reporter, release: Callable[[], None]
) -> Responder:
    """`release` frees the model in use. It is called as late as can be, so that a typo costs nothing."""
    spec = find_model(reference, options, reporter)
    release()
    responder: Responder = attach(spec, reporter) or LocalResponder(ChatModel(spec, reporter))
    Store().remember(spec.name)
    return responder


class Saver:
    """Saves a chat as it changes. A failure is reported once, and the chat goes on."""

    def __init__(self, store: ChatStore, report: Callable[[str], None]) -> None:
        self._store, self._report = store, report
        self._saved_at, self._failing = 0.0, False

    def save(self, chat: Chat, first_changed: int, *, only_if_due: bool = False) -> None:
        if not chat.entries or (only_if_due and time.monotonic() - self._saved_at < _SAVE_SECONDS):
            return
        self._saved_at = time.monotonic()
        try:
            self._store.save(chat, 0 if self._failing else first_changed)
            self._failing = False
        except StrataError as error:
            if not self._failing:
                self._report(f"This chat is not being saved. {error}")
            self._failing = True


class PendingReply:
    """Fetches a reply on another thread. The screen takes what has come when it next draws, not once a token."""

    def __init__(self, responder: Responder, turn: Turn) -> None:
        self._responder, self._turn = responder, turn
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._replying: Replying | None = None
        self.cancelled = False

    def start(self, reporter: Reporter) -> None:
        """Raises StrataError if the turn is refused."""
        self._replying = self._responder.reply(self._turn, reporter)
        if self.cancelled:
            self._replying.cancel()

    def fetch(self) -> None:
        for event in self._replying or ():
            self._events.put(event)

    def take(self) -> list[Event]:
        events = []
        with suppress(queue.Empty):
            while True:
                events.append(self._events.get_nowait())
        return events

    def cancel(self) -> None:
        self.cancelled = True
        if self._replying:
            self._replying.cancel()
