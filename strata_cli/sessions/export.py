"""A chat as a Markdown file."""

from collections.abc import Iterator
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file, write_atomically
from strata_cli.base.text import encodable
from strata_cli.sessions.attachments import fenced
from strata_cli.sessions.endings import describe_ending, is_whole
from strata_cli.sessions.saved_chat import Chat, Entry, headline


def _sections(entry: Entry) -> Iterator[str]:
    yield f"## {entry.author}{' (failed)' if entry.failed else ''}"
    for attachment in entry.attachments:
        sent = attachment.as_sent()
        yield sent if isinstance(sent, str) else f"*({attachment.describe()}, not exported)*"
    if entry.reasoning:
        yield "\n".join(f"> {line}".rstrip() for line in entry.reasoning.split("\n"))
    if entry.text:
        yield fenced(entry.text) if entry.role == "tool" else entry.text
    for call in entry.calls:
        yield f"Calls {headline(call.name)}:\n{fenced(call.arguments, 'json')}"
    if entry.role == "assistant" and not is_whole(entry.ending):
        yield f"*({describe_ending(entry.ending)})*"


def chat_markdown(chat: Chat) -> str:
    sections = [f"# {chat.title}"]
    if chat.preferences.system:
        sections += ["## System", chat.preferences.system]
    for count, entry in enumerate(chat.entries, 1):
        sections += _sections(entry)
        if count == chat.preferences.first_entry:
            sections.append(f"*({chat.preferences.describe_trim()})*")
    return encodable("\n\n".join(sections) + "\n")


def export_chat(chat: Chat, path: Path) -> None:
    """Writes a new file, and refuses to replace one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)  # takes the name in one step, and follows no link
    except FileExistsError:
        raise StrataError(f"{path} already exists. Use /export with another name.") from None
    try:
        write_atomically(path, chat_markdown(chat))
    except OSError:
        delete_file(path)
        raise
