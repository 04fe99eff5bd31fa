"""Finds where each message lies in a prompt, and so where a conversation's later prompts may leave this one.

The conversation is rendered once more with a tag around every text, which works whatever the template does.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Message, Turn
from strata_cli.engine.kv.prefix import common_prefix
from strata_cli.engine.types.messages import PromptPart
from strata_cli.engine.types.request import Landmark

_NONCE = f"Z{secrets.token_hex(6)}"  # letters and digits, which no template escapes
_PICTURE = "\ufffc"
_TAG = re.compile(rf"{_NONCE}(\d+)([SE])|(?<={_PICTURE})")

# How likely a later prompt is to leave at each place.
_NEXT_TURN = 8.0  # the end of the last message
_HEAD = 4.0  # the end of the system prompt and tools, which other conversations share
_TOOL_LOOP = 4.0  # just before it: the next user message drops the loop's reasoning
_EDIT = 2.0  # the start of the last user message


class _Tag(NamedTuple):
    offset: int
    message: int
    is_end: bool


def _tag(text: str, number: int) -> str:
    """Puts tags around a text, inside its leading and trailing whitespace, which a template may trim."""
    core = text.strip()
    return text.replace(core, f"{_NONCE}{number}S{core}{_NONCE}{number}E", 1) if core else text


def _tagged(message: Message, number: int) -> Message:
    parts = [_tag(part, number) if isinstance(part, str) else part for part in message.parts]
    return replace(message, parts=parts, reasoning=_tag(message.reasoning, number))


def _flatten(parts: Sequence[PromptPart]) -> str:
    """A picture takes one character."""
    texts = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part.replace(_PICTURE, " "))
        elif isinstance(part, Picture):
            texts.append(_PICTURE)
    return "".join(texts)


def _find_tags(tagged: str) -> Iterator[_Tag]:
    """Each tag, with its offset in the text once all tags are removed. A picture's end counts as a tag."""
    done = removed = number = 0
    for match in _TAG.finditer(tagged):
        number, is_end = int(match[1] or number), match[2] != "S"
        # A text begins with any whitespace that the template has left before it.
        start = match.start() if is_end else done + len(tagged[done : match.start()].rstrip())
        yield _Tag(start - removed, number, is_end)
        done, removed = match.end(), removed + len(match[0])


def _tags_in(prompt: str, tagged: str) -> Iterator[_Tag]:
    """The tags at their offsets in `prompt`. Where tagging changed what the template wrote, they are left out."""
    untagged = _TAG.sub("", tagged)
    same_start = common_prefix(prompt, untagged)
    same_end = common_prefix(prompt[same_start:][::-1], untagged[same_start:][::-1])
    for tag in _find_tags(tagged):
        if tag.offset <= same_start:
            yield tag
        elif tag.offset >= len(untagged) - same_end:
            yield tag._replace(offset=tag.offset + len(prompt) - len(untagged))


def _weights(roles: Sequence[str], tags: list[_Tag]) -> dict[int, float]:
    """How likely a later prompt is to leave this one, keyed by offset."""
    user = max((number for number, role in enumerate(roles) if role == "user"), default=-1)
    loop = next((number for number in range(user + 1, len(roles)) if roles[number] == "assistant"), len(roles))
    spoken = [tag.offset for tag in tags if roles[tag.message] != "system"]
    asked = [tag.offset for tag in tags if user <= tag.message < loop]
    # A system message inside a tool loop may act as a user's.
    reminded = [tag.offset for tag in tags if tag.message > loop and roles[tag.message] == "system"]
    weights = dict.fromkeys(asked[:1], _EDIT) | dict.fromkeys(asked[-1:] + reminded[-1:], _TOOL_LOOP)
    return weights | dict.fromkeys(spoken[:1], _HEAD) | {tag.offset: _NEXT_TURN for tag in tags[-1:]}


def find_landmarks(
    turn: Turn, prompt: Sequence[PromptPart], render: Callable[[Turn], Sequence[PromptPart]]
) -> list[Landmark]:
    """In order, with their positions in characters."""
    try:
        tagged = render(replace(turn, messages=[_tagged(message, n) for n, message in enumerate(turn.messages)]))
    except RequestError:  # a template that reads the messages' text may refuse the tags
        return []
    tags, last = list(_tags_in(_flatten(prompt), _flatten(tagged))), len(turn.messages) - 1
    weights, final = _weights([message.role for message in turn.messages], tags), {tag.message: tag for tag in tags}
    landmarks = []
    for tag in tags:
        ends_message = tag.is_end and tag is final[tag.message]
        message = min(tag.message + 1, last) if ends_message else tag.message
        landmarks.append(Landmark(tag.offset, weights.get(tag.offset, 0), message))
    return landmarks
