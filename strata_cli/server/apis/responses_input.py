"""The body of POST /v1/responses."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Json, Message, Role, Tool, ToolCall, Turn
from strata_cli.server.apis.fields import (
    MAX_TOOLS,
    Conversing,
    Count,
    Lenient,
    ToolName,
    make_tool,
    picture_from_url,
    unsupported_part,
)

# A custom tool takes free text. To the model it is a function with one string.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Part(Lenient):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def read(self) -> str | Picture:
        if self.type == "input_image":
            return picture_from_url(self.image_url)
        if self.type.endswith("text") or self.type == "refusal":
            return self.text or self.refusal
        raise unsupported_part(self.type)


def _parts(content: str | list[_Part]) -> list[str | Picture]:
    return [content] if isinstance(content, str) else [part.read() for part in content]


class _Item(Lenient):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | list[_Part] = ""
    summary: list[_Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | list[_Part] = ""

    def read(self) -> Message | None:
        if self.type == "message":
            role: Role = "system" if self.role == "developer" else self.role
            return Message(role, _parts(self.content))
        if self.type == "reasoning":
            return Message("assistant", reasoning="".join(map(str, _parts(self.content or self.summary))))
        if self.type in ("function_call", "custom_tool_call"):
            given = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
            arguments = given if isinstance(given, str) else json.dumps(given)
            return Message(
                "assistant", calls=[ToolCall(_full_name(self.namespace, self.name), arguments, self.call_id)]
            )
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return Message("tool", _parts(self.output), call_id=self.call_id)
        if self.type == "item_reference":
            raise RequestError("This server stores no items to refer to. Send the whole history, with store: false.")
        return None  # what a hosted tool did


class _Grammar(Lenient):
    definition: str = ""


class DeclaredTool(Lenient):
    type: str
    name: ToolName = "hosted"
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: _Grammar = _Grammar()
    tools: "list[DeclaredTool]" = Field(default_factory=list)
    namespace: str = ""

    def flattened(self) -> "Iterator[DeclaredTool]":
        if self.type in ("function", "custom"):
            yield self
        for inner in self.tools if self.type == "namespace" else ():
            yield from inner.model_copy(update={"namespace": self.name}).flattened()

    def read(self) -> Tool:
        name = _full_name(self.namespace, self.name)
        if self.type == "function":
            return make_tool(name, self.description, self.parameters, self.strict)
        grammar = f"\n\nThe input follows this grammar:\n{self.format.definition}" if self.format.definition else ""
        return Tool(name, self.description + grammar, _CUSTOM_PARAMETERS)


class _NamedChoice(Lenient):
    name: str
    namespace: str = ""


class _Format(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json = Field(default_factory=dict, alias="schema")


class _TextOptions(Lenient):
    format: _Format = _Format()


class Body(Conversing):
    input: str | Annotated[list[_Item], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    stop: str | list[str] = Field(default_factory=list)
    tools: Annotated[list[DeclaredTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    include: list[str] = Field(default_factory=list)
    top_logprobs: Count = 0
    previous_response_id: str = ""
    conversation: object = None

    def declared_tools(self) -> dict[str, DeclaredTool]:
        """By the name that the model knows each by."""
        return {_full_name(tool.namespace, tool.name): tool for outer in self.tools for tool in outer.flattened()}

    def _messages(self) -> list[Message]:
        """One turn of the assistant's arrives as several items."""
        messages = [Message("system", [self.instructions])]
        items = [_Item(content=self.input)] if isinstance(self.input, str) else self.input
        for message in filter(None, (item.read() for item in items)):
            last = messages[-1]
            if last.role == message.role == "assistant":
                parts, calls = [*last.parts, *message.parts], [*last.calls, *message.calls]
                messages[-1] = replace(last, parts=parts, reasoning=last.reasoning + message.reasoning, calls=calls)
            else:
                messages.append(message)
        return messages

    def turn(self) -> Turn:
        if self.previous_response_id or self.conversation:
            raise RequestError("This server keeps no conversations. Send the whole history as input.")
        choice, shape = self.tool_choice, self.text.format
        return Turn(
            messages=self._messages(),
            tools=[tool.read() for tool in self.declared_tools().values()],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else _full_name(choice.namespace, choice.name),
            parallel_calls=self.parallel_tool_calls,
            schema=None if shape.type == "text" else shape.definition or {"type": "object"},
            max_tokens=self.max_output_tokens,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            logprobs=self.top_logprobs if "message.output_text.logprobs" in self.include else None,
            **self.turn_options(),
        )
