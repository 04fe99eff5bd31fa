"""POST /v1/chat/completions"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from strata_cli.base.pictures import Picture
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Json, Message, Role, ToolCall, Turn
from strata_cli.chat.transcript import Transcript
from strata_cli.engine.types.events import (
    CallArguments,
    CallStart,
    Event,
    Finish,
    Progress,
    Reasoning,
    Score,
    Started,
    Text,
)
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.choices import FINISH_REASONS, ChoiceFields, ChoicesWriter
from strata_cli.server.apis.fields import (
    MAX_TOOLS,
    Conversing,
    Count,
    Lenient,
    ToolName,
    answer_logprobs,
    copies,
    make_tool,
    new_id,
    picture_from_url,
    timings,
    unsupported_part,
)
from strata_cli.server.exchange import Writer

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class _Url(Lenient):
    url: str


class _Part(Lenient):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _Url | str = ""

    def read(self) -> str | Picture:
        if self.type == "image_url":
            return picture_from_url(self.image_url if isinstance(self.image_url, str) else self.image_url.url)
        if self.type in ("text", "refusal"):
            return self.text or self.refusal
        raise unsupported_part(self.type)


class _CalledFunction(Lenient):
    name: str
    arguments: str | Json = ""


class _Call(Lenient):
    id: str = ""
    function: _CalledFunction

    def read(self) -> ToolCall:
        arguments = self.function.arguments
        return ToolCall(self.function.name, arguments if isinstance(arguments, str) else json.dumps(arguments), self.id)


class _Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] = ""
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def read(self) -> Message:
        parts = [self.content] if isinstance(self.content, str) else [part.read() for part in self.content]
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
        return Message(
            _ROLES[self.role], parts, reasoning, [call.read() for call in self.tool_calls], self.tool_call_id
        )


class _Function(Lenient):
    name: ToolName
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Tool(Lenient):
    function: _Function


class _Schema(Lenient):
    definition: Json = Field(default_factory=dict, alias="schema")


class _Format(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema = _Schema()


class Body(Conversing, ChoiceFields):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    continue_final_message: bool = False
    return_progress: bool = False

    def turn(self) -> Turn:
        choice, shape = self.tool_choice, self.response_format
        functions = (tool.function for tool in self.tools)
        return Turn(
            messages=[message.read() for message in self.messages],
            continues=self.continue_final_message and self.messages[-1].role == "assistant",
            tools=[make_tool(f.name, f.description, f.parameters, f.strict) for f in functions],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            schema=None if shape.type == "text" else shape.json_schema.definition or {"type": "object"},
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            stops=self.stops,
            logprobs=self.top_logprobs if self.logprobs else None,
            **self.turn_options(),
        )


def _logprobs(scores: Iterable[Score]) -> Json:
    return {"content": answer_logprobs(scores)}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


class _Writer(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: Body) -> None:
        super().__init__(model, body)
        self._body = body
        self._calls: Counter[int] = Counter()

    def _delta(
        self, index: int, delta: Json, reason: str | None = None, scores: Json | None = None, **extra: Json
    ) -> str:
        return self.chunk([{"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}], **extra)

    def opening(self) -> Iterable[str]:
        return [self._delta(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)]

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        scores: list[Score] = []
        for event in events:
            match event:
                case Score(in_answer=True):
                    scores.append(event)
                case Text(text):
                    yield self._delta(index, {"content": text}, scores=_logprobs(scores) if scores else None)
                    scores = []
                case Reasoning(text):
                    yield self._delta(index, {"reasoning_content": text})
                case CallStart(name):
                    yield self._delta(index, {"tool_calls": [{"index": self._calls[index], **_call(name, "")}]})
                    self._calls[index] += 1
                case CallArguments(text):
                    call = {"index": self._calls[index] - 1, "function": {"arguments": text}}
                    yield self._delta(index, {"tool_calls": [call]})
                case Started(total, done) | Progress(done, total) if self._body.return_progress:
                    yield self._delta(index, {}, prompt_progress={"processed": done, "total": total})
        if scores:  # of tokens whose text is held back, or is part of a stop
            yield self._delta(index, {}, scores=_logprobs(scores))
        if events and isinstance(finish := events[-1], Finish):
            yield self._delta(index, {}, FINISH_REASONS[finish.reason], timings=timings([finish]))

    def choice(self, index: int, reply: Transcript) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [_call(call.name, call.arguments) for call in reply.calls]
        return {"message": message, "logprobs": _logprobs(reply.scores) if self._body.logprobs else None}


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    return copies(model.prepare(body.turn()), body.n), _Writer(body.model or model.name, body)
