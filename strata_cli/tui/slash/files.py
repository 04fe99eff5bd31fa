"""The commands that read and write the user's files."""

import glob
import os
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.sessions.documents import Documents, read_documents
from strata_cli.sessions.export import export_chat
from strata_cli.sessions.responder import Responder
from strata_cli.sessions.unsent import with_tokens
from strata_cli.tui.attachment_list import numbered
from strata_cli.tui.slash.registry import command
from strata_cli.tui.status import AbandonedError, ScreenReporter
from strata_cli.tui.threads import in_thread

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp


def _paths(_: "ChatApp", start: str) -> list[str]:
    full = os.path.expanduser(start)
    found = sorted(glob.glob(glob.escape(full) + "*")) if "\0" not in full else []
    return [start + path[len(full) :] + (os.sep if os.path.isdir(path) else "") for path in found[:200]]


def _path(argument: str) -> Path:
    """A file that is dropped on a terminal arrives in quotes, or with a backslash before each space."""
    name = os.path.expanduser(argument.strip("'\""))
    return Path(name if os.path.exists(name) else name.replace("\\ ", " "))


def _read(path: Path, responder: Responder | None, reporter: ScreenReporter) -> Documents:
    """With no model loaded yet, no tokens are counted."""
    with reporter.task(f"Reading {path}"):
        found = read_documents(path, reporter.check, sees_pictures=not responder or responder.sees_pictures)
        if responder:
            found.attachments = with_tokens(found.attachments, responder, reporter.check)
    reporter.check()
    return found


@command("attach", "[PATH|PATTERN]", _paths)
async def _attach(app: "ChatApp", argument: str) -> str:
    """Send text files, PDFs or pictures with your next message."""
    if not argument:
        return "\n".join(numbered(app.unsent.attachments)) or "Nothing is attached. Tab completes a path after /attach."
    if app.attaching:
        raise StrataError("Wait for the last /attach, or press Esc to drop it.")
    reporter = app.attaching = ScreenReporter(app.status, app)
    try:
        found = await in_thread(lambda: _read(_path(argument), app.responder, reporter))
    except AbandonedError:
        return "Stopped. Nothing was attached."
    finally:
        app.attaching = None
    if found.omissions:
        app.history.note("Left out:\n" + "\n".join(found.omissions), problem=True)
    files = found.attachments
    if not files:
        raise StrataError("Nothing was attached.")
    app.unsent.attach(files)
    what = files[0].name if len(files) == 1 else f"{len(files)} files"
    tokens = sum(file.tokens or 0 for file in files)
    cost = f", and take {tokens:,} of the context's {app.status.context:,} tokens" if tokens else ""
    return f"{what} will go with your next message{cost}."


@command("detach", "[N|NAME]")
async def _detach(app: "ChatApp", argument: str) -> str:
    """Remove one attachment from your next message, or all."""
    return f"Removed {', '.join(file.describe() for file in app.unsent.detach(argument))}."


@command("export", "[FILE]", _paths)
async def _export(app: "ChatApp", argument: str) -> str:
    """Save this chat as Markdown, in a new file."""
    if not app.chat.entries:
        raise StrataError("There are no messages yet.")
    path = _path(argument or f"chat-{app.chat.id[:8]}.md")
    export_chat(app.chat, path)
    return f"Saved to {path.absolute()}."
