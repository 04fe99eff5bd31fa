"""POST /v1/messages, Anthropic's API"""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from strata_cli.base.pictures import Picture
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Json, Message, Role, ToolCall, Turn
from strata_cli.chat.formats.scanner import parse_json
from strata_cli.chat.transcript import Transcript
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
from strata_cli.server.apis.fields import (
    MAX_TOOLS,
    Conversing,
    Count,
    Effort,
    Lenient,
    ToolName,
    make_tool,
    new_id,
    picture_from_base64,
    picture_from_url,
    timings,
    unsupported_part,
)
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame

_STOP_REASONS = {
    FinishReason.STOP_STRING: "stop_sequence",
    FinishReason.TOOL_CALLS: "tool_use",
    FinishReason.END_OF_TURN: "end_turn",
    FinishReason.MAX_TOKENS: "max_tokens",
    FinishReason.REPETITION: "max_tokens",
    FinishReason.CONTEXT_FULL: "model_context_window_exceeded",
}
_SIGNATURE = "unsigned"  # clients want one, and send it back unread


class _Source(Lenient):
    type: str = ""
    data: str = ""
    url: str = ""


class _Block(Lenient):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str = _Source()
    id: str = ""
    name: str = ""
    input: object = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | Json" = ""
    is_error: bool = False

    def parts(self) -> list[str | Picture]:
        source = self.source if isinstance(self.source, _Source) else _Source()
        if self.type == "image":
            return [picture_from_base64(source.data) if source.type == "base64" else picture_from_url(source.url)]
        if self.type == "document" and source.type == "text":
            return [source.data]
        if self.type == "document":
            raise unsupported_part(f"document ({source.type})")
        # Blocks that only Anthropic's own servers give a meaning to are passed over.
        return [text] if (text := self.text or self.tool_name) else []


def _parts(content: str | list[_Block] | Json) -> list[str | Picture]:
    if isinstance(content, dict):
        return [json.dumps(content, ensure_ascii=False)]
    return [content] if isinstance(content, str) else [part for block in content for part in block.parts()]


class _Message(Lenient):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Block] = ""

    def read(self) -> Iterator[Message]:
        role: Role = "system" if self.role == "developer" else self.role
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            yield Message("tool", ["Error:"] * result.is_error + _parts(result.content), call_id=result.tool_use_id)
        calls = [
            ToolCall(block.name, json.dumps(block.input), block.id) for block in blocks if block.type == "tool_use"
        ]
        if (parts := _parts(self.content)) or calls or not results:
            yield Message(role, parts, "".join(block.thinking for block in blocks), calls)


class _Tool(Lenient):
    name: ToolName = "hosted"
    description: str = ""
    input_schema: Json | None = None  # a tool that Anthropic hosts has none
    strict: bool = False


class _ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Lenient):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count = 0


class _Format(Lenient):
    definition: Json | None = Field(default=None, alias="schema")


class _Output(Effort):
    format: _Format = _Format()


class Body(Conversing):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[_Block] = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = Field(default_factory=list)
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()

    def turn(self) -> Turn:
        choice, options = self.tool_choice, self.turn_options()
        options["effort"] = "none" if self.thinking.type == "disabled" else options["effort"]
        options["thinking_budget"] = self.thinking.budget_tokens or options["thinking_budget"]
        if self.thinking.type == "enabled":
            options["template_arguments"] = {"enable_thinking": True, **options["template_arguments"]}
        messages = [Message("system", _parts(self.system)), *(m for message in self.messages for m in message.read())]
        return Turn(
            messages=messages,
            continues=messages[-1].role == "assistant" and not messages[-1].calls,
            tools=[
                make_tool(t.name, t.description, t.input_schema, t.strict)
                for t in self.tools
                if t.input_schema is not None
            ],
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=self.output_config.format.definition,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            **options,
        )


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

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.for_anthropic(), named=True)]

    def whole(self, replies: list[Transcript]) -> Json:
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
