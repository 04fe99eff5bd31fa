"""Saving a chat as it changes."""

import time
from collections.abc import Callable

from strata_cli.base.errors import StrataError
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.saved_chat import Chat

_SAVE_SECONDS = 0.5


class Saver:
    """A failure to write is reported once, and the chat goes on."""

    def __init__(self, store: ChatStore, report: Callable[[str], None]) -> None:
        self._store, self._report = store, report
        self._saved_at = 0.0
        self.is_failing = False

    def save(self, chat: Chat, *, if_due: bool = False) -> None:
        """Raises ChatDeletedError."""
        if not chat.entries or (if_due and time.monotonic() - self._saved_at < _SAVE_SECONDS):
            return
        self._saved_at, identity = time.monotonic(), chat.id
        try:
            self._store.save(chat, rewrite=self.is_failing)
            self.is_failing = False
        except ChatDeletedError:
            raise
        except StrataError as error:
            if not self.is_failing:
                self._report(f"This chat is not being saved. {error}")
            self.is_failing = True
        if chat.id != identity:
            self._report("This chat was also continued elsewhere, so this version is now saved as a second chat.")
