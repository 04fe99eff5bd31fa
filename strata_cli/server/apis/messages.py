"""POST /v1/messages, Anthropic's API"""

from collections.abc import Iterable, Iterator

from strata_cli.base.json_values import Json, parse_json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Started,
    Text,
)
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.messages_input import Body
from strata_cli.server.apis.replies import new_id, timings
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame

__all__ = ["Body", "error_body", "prepare"]

_STOP_REASONS = {
    FinishReason.STOP_STRING: "stop_sequence",
    FinishReason.TOOL_CALLS: "tool_use",
    FinishReason.END_OF_TURN: "end_turn",
    FinishReason.MAX_TOKENS: "max_tokens",
    FinishReason.REPETITION: "max_tokens",
    FinishReason.BROKEN_CALL: "max_tokens",
    FinishReason.CONTEXT_FULL: "model_context_window_exceeded",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = error.message
    if error.overflow:  # Claude Code looks for these very words, and then compacts its history
        message = f"prompt is too long: {error.overflow.tokens} tokens > {error.overflow.limit - 1} maximum"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


_SIGNATURE = "unsigned"  # clients want one, and send it back unread


def _usage(prompt: int, cached: int, output: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _ending(finish: Finish) -> Json:
    stop = finish.detail if finish.reason is FinishReason.STOP_STRING else None
    return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": stop}


def _event(kind: str, **fields: object) -> str:
    return frame({"type": kind, **fields}, named=True)


class _Writer(Writer):
    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._index = -1
        self._open: str | None = None  # the type of the open block

    def heartbeat(self) -> Iterable[str]:
        return [_event("ping")]

    def _close_block(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open = None

    def _open_block(self, kind: str, **fields: object) -> Iterator[str]:
        if kind != self._open or kind == "tool_use":
            yield from self._close_block()
            self._index, self._open = self._index + 1, kind
            yield _event("content_block_start", index=self._index, content_block={"type": kind, **fields})

    def _delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        for event in events:
            match event:
                case Started(prompt, cached):
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                    yield _event("message_start", message={**self._head, **empty, "usage": _usage(prompt, cached, 0)})
                case Text(text):
                    yield from self._open_block("text", text="")
                    yield self._delta("text_delta", text=text)
                case Reasoning(text):
                    yield from self._open_block("thinking", thinking="", signature="")
                    yield self._delta("thinking_delta", thinking=text)
                case CallStart(name):
                    yield from self._open_block("tool_use", id=new_id("toolu_"), name=name, input={})
                case CallArguments(text):
                    yield self._delta("input_json_delta", partial_json=text)
                case CallEnd():
                    yield from self._close_block()
                case Finish():
                    yield from self._close_block()
                    usage = _usage(event.prompt_tokens, event.cached_tokens, event.output_tokens)
                    yield _event("message_delta", delta=_ending(event), usage=usage, timings=timings([event]))
                    yield _event("message_stop")

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error_body(error), named=True)]

    def whole(self, replies: list[CollectedReply]) -> Json:
        (reply,) = replies
        assert reply.finish
        finish, content = reply.finish, list[Json]()
        if reply.reasoning:
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        # An input must be an object here, so a call that was cut off can't be shown without repairing it.
        for call in (call for call in reply.calls if call.whole):
            content.append(
                {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": parse_json(call.arguments)}
            )
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.output_tokens)
        return {**self._head, "content": content, **_ending(finish), "usage": usage, "timings": timings([finish])}


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    return [model.prepare(body.turn())], _Writer(body.model or model.name)
