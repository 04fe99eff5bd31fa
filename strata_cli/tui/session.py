"""Loading the model that answers a chat, and fetching its replies. Nothing here uses a widget."""

import queue
from collections.abc import Callable
from contextlib import suppress

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.chat.conversation import Turn
from strata_cli.clients.responders import server_responder
from strata_cli.engine.types.events import Event
from strata_cli.packs.store import Store
from strata_cli.sessions.responder import LocalResponder, Replying, Responder


def open_responder(
    reference: str | None, options: EngineOptions, reporter: Reporter, release: Callable[[], None]
) -> Responder:
    """`release` frees the model in use. It is called as late as can be, so that a typo costs nothing."""
    spec = find_model(reference, options, reporter)
    release()
    responder = server_responder(spec, reporter) or LocalResponder(ChatModel(spec, reporter))
    Store().remember(spec.name)
    return responder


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
