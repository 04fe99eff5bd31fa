"""The slash commands."""

import glob
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text, write_atomically
from strata_cli.base.pictures import read_picture
from strata_cli.chat.conversation import EFFORTS
from strata_cli.packs.store import Store
from strata_cli.sessions.saved_chat import Chat
from strata_cli.tui.dialogs import ChatChooser
from strata_cli.tui.markdown.parser import code_blocks

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp

Action = Callable[["ChatApp", str], Awaitable[str | None]]

KEYS = """\
Enter sends; Ctrl+J adds a line; Up and Down recall what you sent; Tab completes.
Esc stops a reply; PageUp and PageDown scroll; Ctrl+T shows the thinking; Ctrl+Q quits.
To send a message that starts with a slash, start it with two."""
_SAMPLING = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repeat_penalty": float,
    "seed": int,
    "max_tokens": int,
}
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_MAX_ATTACHED_BYTES = 4 * 10**6


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    help: str
    action: Action
    choices: Callable[[str], Iterable[str]]
    needs_idle: bool


COMMANDS: dict[str, Command] = {}


def command(
    name: str, usage: str = "", choices: Callable[[str], Iterable[str]] = lambda _: (), *, needs_idle: bool = False
) -> Callable[[Action], Action]:
    def register(action: Action) -> Action:
        COMMANDS[name] = Command(name, usage, action.__doc__ or "", action, choices, needs_idle)
        return action

    return register


def is_command(text: str) -> bool:
    """A path such as /usr/bin is not one."""
    return bool(re.match(r"/[a-zA-Z]*(\s|$)", text))


def find_command(text: str) -> tuple[Command, str]:
    name, argument = [*re.split(r"\s", text[1:], maxsplit=1), ""][:2]
    if found := COMMANDS.get(name.lower() or "help"):
        return found, argument.strip(" \t\n")  # a no-break space is typed on purpose
    nearest = get_close_matches(name.lower(), COMMANDS, 1, cutoff=0)[0]
    raise StrataError(f"There is no command /{name}. Did you mean /{nearest}? /help lists them.")


def completions(text: str) -> list[str]:
    if not is_command(text):
        return []
    name, space, argument = text[1:].partition(" ")
    if not space:
        return [f"/{each} " for each in COMMANDS if each.startswith(name)]
    choices = COMMANDS[name].choices(argument) if name in COMMANDS else ()
    return [f"/{name} {choice}" for choice in choices if choice.startswith(argument)]


def hints(text: str) -> list[str]:
    """What to show under a command that is being typed."""
    if not is_command(text):
        return []
    name, space, _ = text[1:].partition(" ")
    fitting = [each for each in COMMANDS.values() if (each.name == name if space else each.name.startswith(name))]
    if len(fitting) > 6:
        return ["  ".join(f"/{each.name}" for each in fitting)]
    choices = [choice.partition(" ")[2] for choice in completions(text)[:12]] if space else []
    return [f"/{each.name} {each.usage}".ljust(24) + each.help for each in fitting] + ["  ".join(choices)] * bool(
        choices
    )


def _paths(start: str) -> list[str]:
    full = os.path.expanduser(start)
    found = sorted(glob.glob(glob.escape(full) + "*")) if "\0" not in full else []
    return [start + path[len(full) :] + os.sep * os.path.isdir(path) for path in found[:200]]


def _path(argument: str) -> Path:
    return Path(os.path.expanduser(argument.strip("'\"")))  # a file dropped on a terminal arrives in quotes


@command("help")
async def _help(app: "ChatApp", _: str) -> str:
    """List the commands and keys."""
    return "\n".join([*(f"/{each.name} {each.usage}".ljust(22) + each.help for each in COMMANDS.values()), "", KEYS])


@command("model", "[MODEL]", lambda _: Store().names(), needs_idle=True)
async def _model(app: "ChatApp", argument: str) -> None:
    """Switch to another model."""
    app.load_model(argument or None, choose=not argument)


@command("system", "[TEXT|off]")
async def _system(app: "ChatApp", argument: str) -> str:
    """Show or set the system prompt."""
    if argument:
        app.prefer(system="" if argument.lower() == "off" else argument)
    return f"System prompt: {app.chat.preferences.system or '(none)'}"


@command("think", "[LEVEL]", lambda _: ("default", *EFFORTS))
async def _think(app: "ChatApp", argument: str) -> str:
    """Show or set how hard the model thinks."""
    if level := argument.lower():
        app.prefer(effort={"default": None, "off": "none"}.get(level, level))
    return f"Thinking: {app.chat.preferences.effort or 'default'}"


@command("set", "[NAME VALUE]", lambda _: (f"{name} " for name in _SAMPLING))
async def _set(app: "ChatApp", argument: str) -> str:
    """Show or set sampling; 'default' resets one."""
    if argument:
        name, _, value = argument.lower().replace("=", " ").partition(" ")
        name, value = name.replace("-", "_"), value.strip()
        try:
            app.prefer(**{name: None if value == "default" and name in _SAMPLING else _SAMPLING[name](value)})
        except (KeyError, ValueError):
            raise StrataError(f"Use /set NAME NUMBER, where NAME is one of: {', '.join(_SAMPLING)}.") from None
    values = {name: getattr(app.chat.preferences, name) for name in _SAMPLING}
    return ", ".join(f"{name} {'default' if value is None else value}" for name, value in values.items())


@command("stop", "[TEXT|off]")
async def _stop(app: "ChatApp", argument: str) -> str:
    """Add a stop string; \\n is a line break."""
    if argument:
        stop = argument.replace("\\n", "\n").replace("\\t", "\t")
        app.prefer(stops=() if argument.lower() == "off" else (*app.chat.preferences.stops, stop))
    return f"Stop strings: {json.dumps(app.chat.preferences.stops, ensure_ascii=False)}"


@command("retry", needs_idle=True)
async def _retry(app: "ChatApp", _: str) -> None:
    """Answer the last message again."""
    app.answer(app.chat.entries[: app.last_message() + 1])


@command("edit", needs_idle=True)
async def _edit(app: "ChatApp", _: str) -> str:
    """Change the last message and send it again."""
    app.editing = app.last_message()
    app.composer.put(app.chat.entries[app.editing].text)
    return "Editing your last message. Enter replaces it; Esc leaves it as it is."


@command("continue", needs_idle=True)
async def _continue(app: "ChatApp", _: str) -> None:
    """Go on with a reply that was cut."""
    app.last_message()
    app.answer(app.chat.entries)


@command("copy", "[code [N]]", lambda _: ["code"])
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
    return f"Copied {len(text):,} characters."


@command("attach", "FILE", _paths)
async def _attach(app: "ChatApp", argument: str) -> str:
    """Send a text file or a picture with your next message."""
    path = _path(argument)
    if not os.path.isfile(path):
        raise StrataError(f"There is no file at {path}. Use /attach FILE; Tab completes the path.")
    if path.suffix.lower() in _PICTURE_SUFFIXES:
        if app.responder and not app.responder.sees_pictures:
            raise StrataError(f"{app.responder.name} can't see pictures. /model switches to one that can.")
        app.pictures.append(read_picture(path))
    else:
        text = read_text(path, _MAX_ATTACHED_BYTES).rstrip("\n")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        app.files.append(f"{path.name}:\n{fence}\n{text}\n{fence}")
    return f"{path.name} will go with your next message."


@command("export", "[FILE]", _paths)
async def _export(app: "ChatApp", argument: str) -> str:
    """Save this chat as Markdown."""
    app.last_message()
    path = _path(argument or f"chat-{app.chat.id[:8]}.md")
    if os.path.lexists(path):
        raise StrataError(f"{path} already exists. Use /export with another name.")
    write_atomically(path, app.chat.markdown())
    return f"Saved to {path.absolute()}."


@command("trim", needs_idle=True)
async def _trim(app: "ChatApp", _: str) -> str:
    """Stop sending the older half of this chat."""
    first, last = app.chat.preferences.first_entry, len(app.chat.entries) - 1
    starts = [n for n in range(first + 1, last + 1) if app.chat.entries[n].role == "user"]
    if first > last:
        raise StrataError("There is nothing left to leave out.")
    cut = starts[(len(starts) - 1) // 2] if starts else last + 1
    app.prefer(first_entry=cut)
    return f"The first {cut} messages are no longer sent to the model. They stay in the saved chat."


@command("new", needs_idle=True)
async def _new(app: "ChatApp", _: str) -> None:
    """Start a new chat with the same settings."""
    app.open_chat(Chat(app.chat.model, replace(app.chat.preferences, first_entry=0)))


@command("chats", "[SEARCH]", needs_idle=True)
async def _chats(app: "ChatApp", argument: str) -> None:
    """Search, reopen or delete saved chats."""
    identity = await app.push_screen_wait(ChatChooser(app.store, argument))
    if chat := identity and app.store.load(identity):
        app.open_chat(chat)
    elif app.chat.revision and not app.store.load(app.chat.id):
        await _new(app, "")


@command("theme", "[dark|light]", lambda _: ("dark", "light"))
async def _theme(app: "ChatApp", argument: str) -> None:
    """Switch between the dark and the light theme."""
    dark = argument.lower() == "dark" if argument else not app.current_theme.dark
    app.theme = "textual-dark" if dark else "textual-light"


@command("quit")
async def _quit(app: "ChatApp", _: str) -> None:
    """Leave. The chat is already saved."""
    app.exit()
