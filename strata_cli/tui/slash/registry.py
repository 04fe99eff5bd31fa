"""Finding, completing and explaining a command."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp

Action = Callable[["ChatApp", str], Awaitable[str | None]]
Choices = Callable[["ChatApp", str], Iterable[str]]  # is given the start of the argument

KEYS = """\
Enter sends; Ctrl+J adds a line; Up and Down recall what you sent; Tab completes.
Esc stops a reply or tool; PageUp and PageDown scroll; Ctrl+T shows the thinking; Ctrl+Q quits.
To send a message that starts with a slash, start it with two."""


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    help: str
    action: Action
    choices: Choices
    needs_idle: bool


COMMANDS: dict[str, Command] = {}


def command(
    name: str, usage: str = "", choices: Choices = lambda *_: (), *, needs_idle: bool = False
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


def completions(app: "ChatApp", text: str) -> list[str]:
    if not is_command(text):
        return []
    name, space, argument = text[1:].partition(" ")
    if not space:
        return [f"/{each} " for each in COMMANDS if each.startswith(name)]
    choices = COMMANDS[name].choices(app, argument) if name in COMMANDS else ()
    return [f"/{name} {choice}" for choice in choices if choice.startswith(argument)]


def hints(app: "ChatApp", text: str) -> list[str]:
    """What to show under a command that is being typed."""
    if not is_command(text):
        return []
    name, space, _ = text[1:].partition(" ")
    fitting = [each for each in COMMANDS.values() if (each.name == name if space else each.name.startswith(name))]
    if len(fitting) > 6:
        return ["  ".join(f"/{each.name}" for each in fitting)]
    lines = [f"/{each.name} {each.usage}".ljust(24) + each.help for each in fitting]
    if space and (choices := completions(app, text)[:12]):
        lines.append("  ".join(choice.partition(" ")[2] for choice in choices))
    return lines


@command("help")
async def _help(app: "ChatApp", _: str) -> str:
    """List the commands and keys."""
    return "\n".join([*(f"/{each.name} {each.usage}".ljust(24) + each.help for each in COMMANDS.values()), "", KEYS])
