"""What a model gives back: a reply as it is written, and whole."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from strata_cli._api.options import Schema
from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import NOT_JSON, parse_json
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types import events
from strata_cli.engine.types.events import FinishReason


@dataclass(frozen=True, kw_only=True)
class Finish:
    """Why a reply ended. `detail` is the stop string, the error, or what was passed to `Stream.stop`."""

    reason: FinishReason
    detail: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str  # for the `tool_call_id` of the message that answers it
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    finish: Finish
    calls: tuple[ToolCall, ...] = ()  # only those that are whole
    _schema: Schema | None = field(default=None, repr=False, compare=False)

    @property
    def parsed(self) -> Any:
        """The answer as the `schema` that was asked for: an instance of a pydantic model, or else JSON's values."""
        if self._schema is None:
            raise StrataError("This reply was not asked for a schema.\nPass schema=..., or read its text.")
        if self.finish.reason is not FinishReason.END_OF_TURN or (value := parse_json(self.text)) is NOT_JSON:
            raise StrataError(
                f"The reply has no whole answer: it ended as {self.finish.reason}.\nSee its finish, text and calls."
            )
        if not isinstance(self._schema, type):
            return value
        try:
            return self._schema.model_validate_json(self.text)
        except ValidationError as error:
            raise StrataError(f"The answer fits the JSON schema, and fails the model's own checks.\n{error}") from error

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to send back in the next prompt."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _as_json(call.arguments)}}
            for call in self.calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Stream:
    """A reply that is being written. Iterating gives the answer's text, piece by piece."""

    def __init__(self, source: EventStream, model: object, schema: Schema | None) -> None:
        self._source, self._schema = source, schema
        self._model = model  # which would close if nothing held it
        self._written = CollectedReply()
        self._stopped: tuple[FinishReason, str | None] | None = None
        self._reply: Reply | None = None

    def __iter__(self) -> Iterator[str]:
        for event in self._source:
            if isinstance(event, events.Finish):
                self._reply = self._whole(event)
            elif not self._stopped:
                self._written.add([event])
                if isinstance(event, events.Text):
                    yield event.text

    def _whole(self, end: events.Finish) -> Reply:
        reason, detail = self._stopped or (end.reason, end.detail)
        counts = {name: getattr(end, name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")}
        finish, written = Finish(reason=reason, detail=detail, **counts), self._written
        calls = tuple(
            ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=call.name, arguments=arguments)
            for call in written.calls
            if call.whole and isinstance(arguments := parse_json(call.arguments), dict)
        )
        if reason is FinishReason.TOOL_CALLS and len(calls) < len(written.calls) and not self._stopped:
            finish = Finish(reason=FinishReason.BROKEN_CALL, detail=detail, **counts)
        return Reply(text=written.text, reasoning=written.reasoning, finish=finish, calls=calls, _schema=self._schema)

    def stop(self, reason: FinishReason = FinishReason.CANCELLED, detail: str | None = None) -> None:
        """Ends the reply at the text given out so far, for a reason of the caller's. It does nothing after the end."""
        self._stopped = self._stopped or (FinishReason(reason), detail)
        self._source.cancel()

    def result(self) -> Reply:
        """Waits for the end, and returns the whole reply."""
        while self._reply is None:
            next(iter(self), None)
        return self._reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
