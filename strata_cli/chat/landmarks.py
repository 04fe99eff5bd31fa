"""Finds where each message lies in a prompt, and so where a conversation's later prompts may leave this one.

The conversation is rendered once more with a tag around every text, which works whatever the template does.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Message, Turn
from strata_cli.engine.types.messages import PromptPart
from strata_cli.engine.types.request import Landmark

_NONCE = f"Z{secrets.token_hex(6)}"  # letters and digits, which no template escapes
_TAG = re.compile(rf"{_NONCE}(\d+)([SE])")

# How likely a later prompt is to leave at each place.
_NEXT_TURN = 8.0  # the end of the last message
_HEAD = 4.0  # the end of the system prompt and tools, which other conversations share
_TOOL_LOOP = 4.0  # the end of the last user message: the next one drops the reasoning of the loop that follows it
_EDIT = 2.0  # its start


def _tag(text: str, number: int) -> str:
    """Inside any whitespace, which a template may trim."""
    core = text.strip()
    return text.replace(core, f"{_NONCE}{number}S{core}{_NONCE}{number}E", 1) if core else text


def _tagged(message: Message, number: int) -> Message:
    parts = [_tag(part, number) if isinstance(part, str) else part for part in message.parts]
    return replace(message, parts=parts, reasoning=_tag(message.reasoning, number))


def _find_tags(parts: Sequence[PromptPart]) -> Iterator[tuple[int, int, bool]]:
    """Each one's offset in the prompt without tags, its message, and whether it ends a text. A picture takes one."""
    offset = number = 0
    for part in parts:
        if isinstance(part, Picture):
            offset += 1
            yield offset, number, True
        elif isinstance(part, str):
            done = 0
            for match in _TAG.finditer(part):
                number, is_end = int(match[1]), match[2] == "E"
                # A text begins with any whitespace that the template has left before it.
                start = match.start() if is_end else done + len(part[done : match.start()].rstrip())
                yield offset + start, number, is_end
                done = match.end()
                offset -= len(match[0])
            offset += len(part)


def find_landmarks(turn: Turn, render: Callable[[Turn], Sequence[PromptPart]]) -> list[Landmark]:
    """In order, with their positions in characters."""
    try:
        parts = render(replace(turn, messages=[_tagged(message, n) for n, message in enumerate(turn.messages)]))
    except RequestError:  # a template that reads the messages' text may refuse the tags
        return []
    tags, last = list(_find_tags(parts)), len(turn.messages) - 1
    if not tags:
        return []
    spoken = [offset for offset, number, _ in tags if turn.messages[number].role != "system"]
    last_user = max((n for n, message in enumerate(turn.messages) if message.role == "user"), default=-1)
    asked = [offset for offset, number, _ in tags if number == last_user]
    weights = dict.fromkeys(asked[:1], _EDIT) | dict.fromkeys(asked[-1:], _TOOL_LOOP)
    weights |= dict.fromkeys(spoken[:1], _HEAD) | {tags[-1][0]: _NEXT_TURN}
    ends = {number: offset for offset, number, _ in tags}
    return [
        Landmark(offset, weights.get(offset, 0), min(number + (is_end and offset == ends[number]), last))
        for offset, number, is_end in tags
    ]
