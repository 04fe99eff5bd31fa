"""Pairs tool results with their calls. Many templates write no ids, so only its place says whose a result is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from strata_cli.chat.conversation import Message

NO_RESULT = "No result was given."


@dataclass
class _Exchange:
    message: Message
    results: dict[int, Message] = field(default_factory=dict)  # by the place of the call


def _exchanges(messages: Sequence[Message]) -> list[_Exchange]:
    answered = {message.call_id for message in messages if message.role == "tool"}
    exchanges: list[_Exchange] = []
    # Some clients number the calls afresh in each turn, so the latest call with an id is the one that is meant.
    waiting: defaultdict[str, list[tuple[_Exchange, int]]] = defaultdict(list)
    unclaimed: list[tuple[_Exchange, int]] = []  # for results whose ids name no call
    for message in messages:
        if message.role == "tool" and (calls := waiting[message.call_id] or unclaimed):
            exchange, place = calls.pop()
            exchange.results[place] = message
            continue
        exchanges.append(exchange := _Exchange(message))
        if message.role == "assistant":
            unclaimed.clear()
        if message.role == "assistant" and not message.calls:  # a result that comes after an answer stays in place
            waiting.clear()
        for place, call in reversed(list(enumerate(message.calls))):
            (waiting[call.id] if call.id in answered else unclaimed).append((exchange, place))
    return exchanges


def paired(messages: Sequence[Message], id_layout: str) -> Iterator[Message]:
    """Each message with calls, then a result for each call in order, under new ids. A result of no call has no id."""
    exchanges, numbers = _exchanges(messages), count()
    for exchange in exchanges:
        calls = [
            replace(call, id=id_layout.format(name=call.name, index=index, number=next(numbers)))
            for index, call in enumerate(exchange.message.calls)
        ]
        yield replace(exchange.message, calls=calls, call_id="")
        if exchange.results or exchange is not exchanges[-1]:
            for place, call in enumerate(calls):
                yield replace(exchange.results.get(place, Message("tool", [NO_RESULT])), call_id=call.id)
