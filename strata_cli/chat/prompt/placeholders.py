"""Replaces what a model can't read with placeholders.

A client sends its history again every turn, so refusing a part of it would end the conversation for good.
"""

from collections.abc import Sequence
from dataclasses import replace

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import MAX_PICTURES, Picture
from strata_cli.chat.conversation import Message, Placeholder, Turn

_DROPPED_TOGETHER = 16  # each time older pictures go, the prompt is read again from the first of them

_UNSEEN = Placeholder(
    "A picture",
    "you can't see pictures",
    "This model can't see pictures. Use a vision model, with its projector (--mmproj).",
)
_CROWDED_OUT = Placeholder(
    "A picture",
    "only the newest pictures are kept",
    f"A question can have up to {MAX_PICTURES} pictures. Send fewer at a time.",
)


def _new_question(turn: Turn) -> range:
    """The places of the messages that a person has just written, and can still correct."""
    roles = [message.role for message in (turn.messages[:-1] if turn.continues else turn.messages)]
    start = max((place + 1 for place, role in enumerate(roles) if role in ("assistant", "tool")), default=0)
    if start and roles[start - 1] == "tool":  # agents send the files that a tool found as user messages
        return range(0)
    if start and turn.tools:  # an agent keeps a refused message, so its user goes on by writing another
        start = max((place for place, role in enumerate(roles) if role == "user" and place > start), default=start)
    return range(start, len(roles))


def _count_pictures(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, Picture) for message in messages for part in message.parts)


def _pictures_to_drop(turn: Turn, question: range) -> int:
    total, newest = _count_pictures(turn.messages), _count_pictures(turn.messages[question.start if question else -1 :])
    excess = max(total - MAX_PICTURES, 0)
    return max(excess, min(-(-excess // _DROPPED_TOGETHER) * _DROPPED_TOGETHER, total - newest))


def _if_readable(picture: Picture) -> Picture | Placeholder:
    try:
        picture.size()
    except RequestError as error:
        return Placeholder("A picture", "it is damaged, animated, too large or in an unknown format", str(error))
    return picture


def prepare_turn(turn: Turn, *, sees_pictures: bool) -> Turn:
    """Raises RequestError only for what is in a new question. It decodes new pictures, so call it in a thread."""
    question = _new_question(turn)
    to_drop, messages = _pictures_to_drop(turn, question), []
    for place, message in enumerate(turn.messages):
        parts: list[str | Picture] = []
        for given in message.parts:
            part = given
            if isinstance(given, Picture):
                part = _UNSEEN if not sees_pictures else _CROWDED_OUT if to_drop > 0 else _if_readable(given)
                to_drop -= 1
            if isinstance(part, Placeholder) and place in question:
                raise RequestError(part.refusal)
            parts.append(str(part) if isinstance(part, str) else part)
        messages.append(replace(message, parts=parts))
    return replace(turn, messages=messages)
