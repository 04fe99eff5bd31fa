"""Gives the model a stand-in for a tool name that its format couldn't write, such as one with a space or a bracket."""

import re
import zlib
from dataclasses import replace

from strata_cli.chat.conversation import Message, Tool, Turn
from strata_cli.chat.markup.layout import NAME


def _writable(name: str) -> str:
    """The name, or its stand-in. That depends on the name alone, so it is the same at every turn."""
    if NAME.fullmatch(name):
        return name
    words = "_".join(re.findall(r"\w+", name))[:64]
    return f"{words}_{zlib.crc32(name.encode(errors='replace')):08x}"


def _renamed(tool: Tool) -> Tool:
    return tool if NAME.fullmatch(tool.name) else replace(tool, name=_writable(tool.name), client_name=tool.name)


def _with_calls_renamed(message: Message) -> Message:
    return replace(message, calls=[replace(call, name=_writable(call.name)) for call in message.calls])


def with_writable_names(turn: Turn) -> Turn:
    if all(NAME.fullmatch(tool.name) for tool in (*turn.tools, *turn.loaded_tools)):
        return turn
    return replace(
        turn,
        messages=list(map(_with_calls_renamed, turn.messages)),
        tools=list(map(_renamed, turn.tools)),
        loaded_tools=list(map(_renamed, turn.loaded_tools)),
        named_tool=None if turn.named_tool is None else _writable(turn.named_tool),
        allowed_tools=None if turn.allowed_tools is None else frozenset(map(_writable, turn.allowed_tools)),
    )
