"""Deleting every copy of a chat, or of one of its versions. The caller ends with `ChatStore.wipe_deleted`."""

from collections.abc import Iterable

from strata_cli.base.errors import StrataError
from strata_cli.engine.kv.deletion import forget_chat
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.saved_chat import Chat, Entry


def forget_cached(cache_ids: Iterable[str]) -> None:
    """Deletes a chat from the prefix cache, on disk and in every running engine."""
    for identity in cache_ids:
        forget_chat(identity)


def delete_chat(store: ChatStore, identity: str) -> None:
    """The cache goes first: if the program dies in between, the chat is still listed, and can be deleted again."""
    try:
        forget_cached(store.cache_ids(identity))
    finally:
        store.delete(identity)


def _drop_and_save(store: ChatStore, chat: Chat, last: Entry) -> None:
    """If saving fails, the version stays. Otherwise new messages would take numbers that the file still uses."""
    tree = dict(chat.tree)
    chat.drop_version(last)
    try:
        store.save(chat, rewrite=True)
    except StrataError:
        chat.tree = tree
        raise


def delete_version(store: ChatStore, chat: Chat, last: Entry) -> None:
    """Deletes the version that ends in `last`, and the whole chat from the cache, which can't tell versions apart."""
    identity = chat.id
    try:
        forget_cached(chat.cache_ids)
    finally:
        _drop_and_save(store, chat, last)
    if chat.id != identity:
        raise StrataError("This chat was also continued elsewhere, and that copy still has the version. See /chats.")
