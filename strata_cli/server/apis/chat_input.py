"""The body of POST /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Message, Role, Tool, ToolCall, Turn
from strata_cli.server.apis.choices import ChoiceFields
from strata_cli.server.apis.content import Part, as_text, file_parts, opaque_unless, picture_part, unknown_part
from strata_cli.server.apis.field_types import Count, Items, Lenient
from strata_cli.server.apis.fields import Conversing
from strata_cli.server.apis.tools import Choice, Mode, Toolbox, ToolName, custom_arguments, custom_tool, function_tool

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class _Url(Lenient):
    url: str = ""


class _File(Lenient):
    filename: str = ""
    file_data: str = ""


class _Part(Lenient):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: _Url | str = ""
    file: _File = _File()

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        return opaque_unless(data, ("text", "refusal", "image_url", "file"))

    def read(self) -> list[Part]:
        if self.type == "image_url":
            return [picture_part(self.image_url if isinstance(self.image_url, str) else self.image_url.url)]
        if self.type == "file":
            return file_parts(self.file.filename, self.file.file_data)
        return [self.text or self.refusal if self.text or self.type in ("text", "refusal") else unknown_part(self.type)]


class _Called(Lenient):
    name: str = ""
    arguments: Any = ""
    input: str = ""


class _Call(Lenient):
    id: str = ""
    function: _Called = _Called()
    custom: _Called | None = None

    def read(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.custom.name, custom_arguments(self.custom.input), self.id)
        return ToolCall(self.function.name, as_text(self.function.arguments), self.id)


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[_Part | str] = ""
    name: str = ""
    images: Items[_Part | str] = Field(default_factory=list)  # beside the content, as Ollama and OpenRouter have them
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: Items[_Call] = Field(default_factory=list)
    function_call: _Called | None = None
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _result_as_text(cls, data: Any) -> Any:
        """Some clients pass on whatever value a tool returned."""
        content = data.get("content") if isinstance(data, dict) and data.get("role") in ("tool", "function") else None
        are_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        return data if content is None or are_parts else data | {"content": as_text(content)}

    def read(self) -> Message:
        given = [self.content] if isinstance(self.content, str) else self.content
        parts = [part for each in given for part in ([each] if isinstance(each, str) else each.read())]
        if self.refusal:
            parts = [*filter(None, parts), self.refusal]
        for image in self.images:
            parts += [picture_part(image)] if isinstance(image, str) else image.read()
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
        calls = self.tool_calls or ([_Call(function=self.function_call)] if self.function_call else [])
        role = _ROLES[self.role]
        return Message(role, parts, reasoning, [call.read() for call in calls], self.tool_call_id, self.name)


class _Function(Lenient):
    name: ToolName
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def read(self) -> Tool:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class _Grammar(Lenient):
    syntax: str = ""
    definition: str = ""


class _Format(Lenient):
    grammar: _Grammar = _Grammar()


class _Custom(Lenient):
    name: ToolName
    description: str = ""
    format: _Format = _Format()

    def read(self) -> Tool:
        return custom_tool(self.name, self.description, self.format.grammar.syntax, self.format.grammar.definition)


class ChatTool(Lenient):
    type: str = "function"
    function: _Function | None = None
    custom: _Custom | None = None

    @property
    def own(self) -> _Function | _Custom | None:
        """None for a hosted tool."""
        if self.type in ("function", "custom") and not (self.function or self.custom):
            raise RequestError(f'A tool of type {self.type} needs its name inside a "{self.type}" object.')
        return self.custom or self.function

    @property
    def name(self) -> str:
        return self.own.name if self.own else self.type


class _Allowed(Lenient):
    mode: Mode = "auto"
    tools: Items[ChatTool]


class _ToolChoice(ChatTool):
    allowed_tools: _Allowed | None = None

    def read(self) -> Choice:
        if allowed := self.allowed_tools:
            return Choice(allowed.mode, allowed=frozenset(tool.name for tool in allowed.tools))
        return Choice("required", self.name)


def toolbox_of(tools: Iterable[ChatTool]) -> Toolbox:
    toolbox = Toolbox()
    for tool in tools:
        if tool.own:
            toolbox.declare(tool.own.read())
        else:
            toolbox.declare_hosted(tool.type)
    return toolbox


class Body(Conversing, ChoiceFields):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Count = 0
    n_probs: Count = 0
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: Mode | _ToolChoice = "auto"
    functions: Items[_Function] = Field(default_factory=list)  # the older form of tools, with one call to a turn
    function_call: Mode | _Function = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    return_progress: bool = False

    @model_validator(mode="after")
    def _take_n_probs(self) -> Self:
        """It is llama-server's way to ask for `logprobs` and `top_logprobs` at once."""
        if self.n_probs and not self.logprobs:
            self.logprobs, self.top_logprobs = True, self.n_probs
        return self

    def _choice(self) -> Choice:
        if self.functions and self.tools:
            raise RequestError("A request can have tools or functions, and not both. Use tools.")
        choice = self.tool_choice if self.function_call == "auto" else self.function_call
        if isinstance(choice, _Function):
            return Choice("required", choice.name)
        return Choice(choice) if isinstance(choice, str) else choice.read()

    def turn(self) -> Turn:
        continues = self.continue_final_message and self.messages[-1].role == "assistant"
        if not (self.add_generation_prompt or continues):
            raise RequestError("add_generation_prompt can only be false with continue_final_message.")
        toolbox = toolbox_of([*self.tools, *(ChatTool(function=function) for function in self.functions)])
        return Turn(
            messages=[message.read() for message in self.messages],
            continues=continues,
            parallel_calls=self.parallel_tool_calls and not self.functions,
            logprobs=self.top_logprobs if self.logprobs else None,
            **toolbox.turn_options(self._choice()),
            **self.turn_options(),
        )
