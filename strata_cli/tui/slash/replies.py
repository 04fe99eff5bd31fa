"""The commands that work on a chat's messages."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.sessions.deletion import delete_version
from strata_cli.sessions.saved_chat import Chat, Entry, headline
from strata_cli.tui.dialogs import Choice, SearchChooser
from strata_cli.tui.markdown.parser import code_blocks
from strata_cli.tui.slash.registry import command

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp


@command("retry", needs_idle=True)
async def _retry(app: "ChatApp", _: str) -> None:
    """Answer the last message again. /versions has the earlier answers."""
    question, last = app.chat.questions()[-1], app.chat.entries[-1]
    has_answer = last.text or last.reasoning or last.calls or last.parent != question.number
    app.answer(app.chat.path_to(question.number) if has_answer else app.chat.entries)


@command("continue", needs_idle=True)
async def _continue(app: "ChatApp", _: str) -> None:
    """Go on with a reply that was cut, or stopped among its calls."""
    if app.chat.questions():
        app.answer(app.chat.entries)


def _holds(entry: Entry, text: str) -> bool:
    texts = [entry.text, *(f"{call.name} {call.arguments}" for call in entry.calls)]
    return any(text.casefold() in each.casefold() for each in texts)


def _find_questions(chat: Chat, text: str, most: int) -> list[Choice]:
    found = [(place, entry) for place, entry in enumerate(chat.questions(), 1) if _holds(entry, text)]
    return [Choice(str(place), headline(entry.text), f"/edit {place}") for place, entry in found[::-1][:most]]


@command("edit", "[N|list|SEARCH]", lambda *_: ["list"], needs_idle=True)
async def _edit(app: "ChatApp", argument: str) -> str | None:
    """Change your last message, or an earlier one, and send it again."""
    questions = {str(place): entry for place, entry in enumerate(app.chat.questions(), 1)}
    place: str | None = argument or str(len(questions))
    if place not in questions:
        search = "" if argument.lower() == "list" else argument
        place = await app.push_screen_wait(SearchChooser("Your messages", partial(_find_questions, app.chat), search))
    if not place:
        return None
    app.unsent.edit(questions[place])
    app.composer.put(questions[place].text)
    return f"Editing your message {place} of {len(questions)}. Enter sends it as a new version; Esc leaves it as it is."


def _find_versions(chat: Chat, text: str, most: int) -> list[Choice]:
    """All but the one that is shown."""
    choices = []
    others = (last for last in reversed(chat.versions()) if last is not chat.entries[-1])
    paths = (chat.path_to(last.number) for last in others)
    for path in islice((path for path in paths if any(_holds(entry, text) for entry in path)), most):
        question = next(entry for entry in reversed(path) if entry.role == "user")
        detail = f"{len(path)} messages; {path[-1].author}, to: {headline(question.text)}"
        choices.append(Choice(str(path[-1].number), headline(path[-1].text) or "(no answer)", detail))
    return choices


@command("versions", "[SEARCH]", needs_idle=True)
async def _versions(app: "ChatApp", argument: str) -> None:
    """Go back to what /retry or /edit replaced, or delete it."""
    chat = app.chat
    if len(chat.versions()) < 2:
        raise StrataError("This chat has no other version. /retry and /edit make one.")

    def delete(number: str) -> None:
        app.delete_for_good(partial(delete_version, app.store, chat, chat.tree[int(number)]))
        app.open_chat(app.chat)

    deletion = ("Delete this version for good?", delete)
    chooser = SearchChooser("Other versions of this chat", partial(_find_versions, chat), argument, deletion=deletion)
    if (number := await app.push_screen_wait(chooser)) and app.chat is chat:
        chat.adopt(chat.path_to(int(number)))
        app.open_chat(chat)
        app.prefer(first_entry=chat.first_sent(chat.entries))


@command("trim", "[off]", lambda *_: ["off"], needs_idle=True)
async def _trim(app: "ChatApp", argument: str) -> str:
    """Stop sending the older half of this chat, or send it all again."""
    if argument.lower() in ("off", "undo"):
        app.prefer(first_entry=0)
        return "The whole chat is sent to the model."
    if argument:
        raise StrataError("Use /trim to leave out the older half, or /trim off to send it all again.")
    first, entries = app.chat.preferences.first_entry, app.chat.entries
    if first >= len(entries):
        raise StrataError("There is nothing left to leave out.")
    starts = [index for index in range(first + 1, len(entries)) if entries[index].role == "user"]
    app.prefer(first_entry=starts[(len(starts) - 1) // 2] if starts else len(entries))
    return f"{app.chat.preferences.describe_trim()} They stay in the saved chat."


@command("copy", "[code [N]]", lambda *_: ["code"])
async def _copy(app: "ChatApp", argument: str) -> str:
    """Copy the last reply, or a code block in it."""
    text = next((entry.text for entry in reversed(app.chat.entries) if entry.role == "assistant" and entry.text), "")
    if not text:
        raise StrataError("There is no reply to copy yet.")
    if argument:
        blocks, number = code_blocks(text), argument.removeprefix("code").strip()
        if not blocks or (number and number not in map(str, range(1, len(blocks) + 1))):
            raise StrataError(f"The last reply has {len(blocks)} code blocks. Use /copy, /copy code or /copy code N.")
        text = blocks[int(number or 0) - 1]
    app.copy_to_clipboard(text)
    return f"Asked the terminal to copy {len(text):,} characters. If it doesn't allow that (OSC 52), use /export."
