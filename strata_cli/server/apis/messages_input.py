"""The body of POST /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Message, Role, Tool, ToolCall, Turn
from strata_cli.server.apis.content import Part, as_text, file_parts, labels, opaque_unless, picture_part, unknown_part
from strata_cli.server.apis.field_types import Items, Lenient
from strata_cli.server.apis.fields import Conversing, Effort
from strata_cli.server.apis.tools import Choice, Toolbox, ToolName, function_tool

_NOT_CONTENT = ("thinking", "redacted_thinking", "tool_use", "tool_result", "fallback")
_CONTENT = (
    "text",
    "image",
    "document",
    "search_result",
    "compaction",
    "tool_reference",
    "tool_addition",
    "tool_removal",
)
_RECORDS = ("_tool_use", "_tool_result", "browser_state")  # of what Anthropic's own servers did


class _Tool(Lenient):
    type: str = "custom"
    name: ToolName = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: Items[Any] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_own(self) -> bool:
        return bool(self.name) and (self.type == "custom" or self.input_schema is not None)

    def read(self) -> Tool:
        examples = f"\n\nExamples of its input: {as_text(self.input_examples)}" if self.input_examples else ""
        return function_tool(self.name, self.description + examples, self.input_schema, self.strict)


class _ToolChange(Lenient):
    name: str = ""
    definition: _Tool = _Tool()


class _Source(Lenient):
    type: str = ""
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: "str | Items[_Block]" = ""


class _Block(Lenient):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str = ""
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: object = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    tool: _ToolChange | None = None
    content: "str | Items[_Block] | Json" = ""
    is_error: bool = False
    record: str = ""

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        return opaque_unless(data, _CONTENT + _NOT_CONTENT)

    def _document(self, source: _Source, toolbox: Toolbox) -> list[Part]:
        heading = labels(Document=self.title, Context=self.context)
        if source.type in ("text", "content"):
            return heading + _parts(source.data or source.content, toolbox)
        return heading + file_parts("", source.data, source.media_type)

    def _tool_change(self, toolbox: Toolbox) -> str:
        change = self.tool or _ToolChange(name=self.tool_name)
        if self.type == "tool_removal":
            return toolbox.withdraw(change.name)
        return toolbox.load(change.definition.read()) if change.definition.is_own else toolbox.load_named(change.name)

    def parts(self, toolbox: Toolbox) -> list[Part]:
        source = self.source if isinstance(self.source, _Source) else _Source(url=self.source)
        match self.type:
            case "image":
                return [picture_part(source.data or source.url)]
            case "document":
                return self._document(source, toolbox)
            case "search_result":
                return labels(Title=self.title, Source=source.url) + _parts(self.content, toolbox)
            case "compaction":
                return _parts(self.content, toolbox)
            case "tool_reference" | "tool_addition" | "tool_removal":
                return [self._tool_change(toolbox)]
            case "tool_use" | "tool_result":  # out of place: a message reads its own
                return [unknown_part(self.type)]
            case kind if self.text or kind in ("text", *_NOT_CONTENT):
                return [self.text] if self.text else []
        return [self.record if self.type.endswith(_RECORDS) else unknown_part(self.type)]


def _parts(content: str | list[_Block] | Json, toolbox: Toolbox) -> list[Part]:
    if isinstance(content, list):
        return [part for block in content for part in block.parts(toolbox)]
    return [as_text(content)]


class _Message(Lenient):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[_Block] = ""
    name: str = ""
    output_config: Effort | None = None

    def read(self, toolbox: Toolbox) -> Iterator[Message]:
        role: Role = "system" if self.role == "developer" else self.role
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            heading: list[Part] = ["Error:"] if result.is_error else []
            yield Message("tool", heading + _parts(result.content, toolbox), call_id=result.tool_use_id)
        calls = [
            ToolCall(block.name, json.dumps(block.input), block.id) for block in blocks if block.type == "tool_use"
        ]
        others = [block for block in blocks if block.type not in ("tool_use", "tool_result")]
        parts = _parts(self.content if isinstance(self.content, str) else others, toolbox)
        if parts or calls or not results:
            yield Message(role, parts, "".join(block.thinking for block in blocks), calls, name=self.name)


class _ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read(self) -> Choice:
        if self.type == "auto" or self.type == "none":
            return Choice(self.type)
        return Choice("required", self.name if self.type == "tool" else None)


class Body(Conversing):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[_Block] = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()

    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        for tool in self.tools:
            if tool.is_own:
                toolbox.declare(tool.read(), deferred=tool.defer_loading)
            elif tool.type == "custom":
                raise RequestError("A tool has no name. Give each a name and an input_schema.")
            else:
                toolbox.declare_hosted(tool.type, tool.name)
        if any(tool.type.startswith("tool_search") for tool in self.tools):
            toolbox.list_deferred()
        return toolbox

    def turn(self) -> Turn:
        toolbox = self._toolbox()
        messages = [Message("system", _parts(self.system, toolbox))]
        messages += (each for message in self.messages for each in message.read(toolbox))
        efforts = [message.output_config.effort for message in self.messages if message.output_config]
        return Turn(
            messages=messages,
            continues=messages[-1].role == "assistant" and not messages[-1].calls,
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            **toolbox.turn_options(self.tool_choice.read(), messages),
            **self.turn_options(efforts[-1] if efforts else None),
        )
