"""The commands that go from one chat to another."""

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.deletion import delete_chat
from strata_cli.sessions.saved_chat import Chat
from strata_cli.tui.dialogs import Choice, SearchChooser
from strata_cli.tui.slash.registry import command

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp


@command("new", needs_idle=True)
async def _new(app: "ChatApp", _: str) -> str | None:
    """Start a new chat with the same settings, and no attachments."""
    app.open_chat(Chat(app.chat.model, replace(app.chat.preferences, first_entry=0)))
    if app.unsent.attachments:
        return f"No longer attached: {', '.join(file.describe() for file in app.unsent.detach('all'))}."
    return None


def _find_chats(store: ChatStore, text: str, most: int) -> list[Choice]:
    return [
        Choice(chat.id, chat.title, f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(chat.updated))}, {chat.model}")
        for chat in store.search(text, most)
    ]


@command("chats", "[SEARCH]", needs_idle=True)
async def _chats(app: "ChatApp", argument: str) -> str | None:
    """Search, reopen or delete saved chats."""

    def delete(identity: str) -> None:
        app.delete_for_good(partial(delete_chat, app.store, identity))

    deletion = ("Delete this chat for good?", delete)
    chooser = SearchChooser("Saved chats", partial(_find_chats, app.store), argument, deletion=deletion)
    identity = await app.push_screen_wait(chooser)
    if identity and (chat := app.store.load(identity)):
        app.open_chat(chat)
        if app.responder and app.responder.name != chat.model:
            return f"This chat was with {chat.model}. {app.responder.name} goes on with it, unless you use /model."
    return None


@command("quit")
async def _quit(app: "ChatApp", _: str) -> None:
    """Leave. The chat is already saved."""
    app.exit()
