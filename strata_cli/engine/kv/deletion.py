"""Deletes conversations from the prefix cache: from the disk at once, and from running engines within a second.

It is quick to import, and needs no llama.cpp.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file
from strata_cli.engine.kv.folder import (
    FINISHED,
    CacheFile,
    cache_folder,
    delete_stale_files,
    describe_file,
    list_files,
    pack_tag,
    tag_of,
)
from strata_cli.engine.kv.tombstones import Tombstone, delete_old_tombstones, new_tombstone

if TYPE_CHECKING:
    from strata_cli.packs.manifest import Pack

_WINDOWS_FILE_IN_USE = 32


def forget_chat(chat_id: str) -> None:
    """Deletes what was cached for requests with this `CacheScope.chat`, and all files of version 1."""
    if chat_id:  # the empty id is that of every request which belongs to no chat
        _forget(new_tombstone("chat", tag_of(chat_id)))


def forget_pack(pack: "Pack | str") -> None:
    """Deletes the pack's conversations, and all files of version 1. A pack that can't be read goes by its name."""
    _forget(new_tombstone("pack", pack_tag(pack if isinstance(pack, str) else pack.name)))


def forget_name(name: str) -> None:
    """Deletes the conversations that were cached under a pack's name. The pack that has it now may save others."""
    _forget(new_tombstone("name", pack_tag(name)))


def clean_cache() -> int:
    """Deletes every conversation. Returns the bytes of disk that this freed."""
    return _forget(new_tombstone("all"))


def expire_cache() -> None:
    """Deletes what nobody has used for a week. It runs unasked, so a folder that can't be changed is no error."""
    with suppress(OSError):
        delete_stale_files(cache_folder())
    with suppress(OSError):
        delete_old_tombstones()


def _forget(tombstone: Tombstone) -> int:
    """The tombstone comes first, so that a save which begins after the files were listed sees it, and gives up."""
    try:
        try:
            tombstone.write()
        except OSError:  # a full disk has room once the files have gone
            freed = _delete_files(tombstone)
            tombstone.write()
            return freed + _delete_files(tombstone)
        return _delete_files(tombstone)
    except OSError as error:
        raise StrataError(
            f"Can't delete conversations from the prefix cache: {error.filename}: {error.strerror}.\n"
            "Make it writable, and run `strata models clean`."
        ) from None


def _delete_files(tombstone: Tombstone) -> int:
    return sum(_delete(file) for file in list_files(cache_folder()) if tombstone.covers(file.pack, file.chat))


def _delete(file: CacheFile) -> int:
    """Returns the bytes freed."""
    try:
        delete_file(file.path)
        if file.is_unfinished and (finished := describe_file(file.path.with_suffix(FINISHED))):
            delete_file(finished.path)  # it was finished after it was listed
    except PermissionError as error:
        if getattr(error, "winerror", None) != _WINDOWS_FILE_IN_USE:
            raise
        return 0  # the engine that has it open deletes it, when it sees the tombstone
    return file.size
