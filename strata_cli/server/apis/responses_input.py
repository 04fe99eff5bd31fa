"""The body of POST /v1/responses."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Message, Role, Tool, ToolCall, Turn
from strata_cli.server.apis.content import Part, as_text, file_parts, opaque_unless, picture_part, unknown_part
from strata_cli.server.apis.field_types import Count, Items, Lenient
from strata_cli.server.apis.fields import Conversing, Effort
from strata_cli.server.apis.tools import Choice, Mode, Toolbox, ToolName, custom_arguments, custom_tool, function_tool

_SEARCH = "tool_search"  # the type of the tool that finds deferred ones, and its name to the model
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_ITEMS = ("message", "reasoning", "additional_tools", "configuration_update", *_CALLS, *_OUTPUTS)
_REFUSED_ITEMS = {
    "item_reference": "This server stores no items to refer to. Send the whole history, with store: false.",
    "compaction_trigger": "compaction_trigger isn't supported. Ask the model for a summary in a message.",
}


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Grammar(Lenient):
    syntax: str = ""
    definition: str = ""


class DeclaredTool(Lenient):
    type: str
    name: ToolName = ""
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    execution: str = "server"
    format: _Grammar | None = None
    tools: "Items[DeclaredTool]" = Field(default_factory=list)
    namespace: str = ""

    @property
    def is_own(self) -> bool:
        return self.type in ("function", "custom") or (self.type == _SEARCH and self.execution == "client")

    @property
    def full_name(self) -> str:
        """As the model knows it."""
        return _full_name(self.namespace, self.name) if self.type in ("function", "custom") else self.type

    def read(self) -> Tool:
        if not self.name and self.type != _SEARCH:
            raise RequestError(f"A tool of type {self.type} has no name. On this API it goes beside the type.")
        if self.type != "custom":
            return function_tool(self.full_name, self.description, self.parameters, self.strict)
        grammar = self.format or _Grammar()
        return custom_tool(self.full_name, self.description, grammar.syntax, grammar.definition)


def _flattened(tools: Iterable[DeclaredTool]) -> Iterator[DeclaredTool]:
    for tool in tools:
        if tool.type == "namespace":
            inherited = {"namespace": tool.name} | ({"defer_loading": True} if tool.defer_loading else {})
            members = [inner.model_copy(update=inherited) for inner in tool.tools]
            if members and tool.description:  # said once, since a server of many tools may have long instructions
                members[0].description += f"\n\nAbout all the tools of {tool.name}: {tool.description}"
            yield from _flattened(members)
        else:
            yield tool


class _Part(Lenient):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str = ""
    filename: str = ""
    file_data: str = ""

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        return opaque_unless(data, ("input_text", "output_text", "refusal", "input_image", "input_file"))

    def read(self) -> list[Part]:
        if self.type == "input_image":
            return [picture_part(self.image_url)]
        if self.type == "input_file":
            return file_parts(self.filename, self.file_data)
        is_text = self.text or self.type.endswith("text") or self.type == "refusal"
        return [self.text or self.refusal if is_text else unknown_part(self.type)]


def _parts(content: str | list[_Part] | Json) -> list[Part]:
    return [part for each in content for part in each.read()] if isinstance(content, list) else [as_text(content)]


class _Item(Lenient):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | Items[_Part] = ""
    summary: Items[_Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""
    output: str | Items[_Part] | Json = ""
    tools: Items[DeclaredTool] = Field(default_factory=list)
    reasoning: Effort | None = None
    record: str = ""

    @model_validator(mode="before")
    @classmethod
    def _known(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") is None and data.keys() <= {"id", "type"}:
            return {"type": "item_reference"}
        if (
            isinstance(data, dict)
            and data.get("type") == "configuration_update"
            and (data.get("tools") or data.get("text"))
        ):
            raise RequestError("A configuration_update can only change the effort. Set tools and text on the request.")
        return opaque_unless(data, _ITEMS)

    def _call(self) -> ToolCall:
        name = _SEARCH if self.type == "tool_search_call" else _full_name(self.namespace, self.name)
        arguments = custom_arguments(self.input) if self.type == "custom_tool_call" else as_text(self.arguments)
        return ToolCall(name, arguments, self.call_id)

    def _load_tools(self, toolbox: Toolbox) -> list[Part]:
        return [toolbox.load(tool.read()) for tool in _flattened(self.tools) if tool.is_own]

    def read(self, toolbox: Toolbox, *, is_last: bool) -> Message:
        match self.type:
            case "message":
                role: Role = "system" if self.role == "developer" else self.role
                return Message(role, _parts(self.content), name=self.name)
            case "reasoning":
                return Message("assistant", reasoning="".join(map(str, _parts(self.content or self.summary))))
            case "tool_search_output":
                return Message("tool", self._load_tools(toolbox) or ["No tool was found."], call_id=self.call_id)
            case "additional_tools" | "configuration_update":
                return Message("system", self._load_tools(toolbox))
            case kind if kind in _CALLS:
                return Message("assistant", calls=[self._call()])
            case kind if kind in _OUTPUTS:
                return Message("tool", _parts(self.output), call_id=self.call_id)
            case kind if kind in _REFUSED_ITEMS:
                raise RequestError(_REFUSED_ITEMS[kind])
            case kind if kind.endswith("_call"):  # of a hosted or built-in tool
                return Message("assistant", [self.record])
        if self.type.endswith(("_output", "_reminder")):
            return Message("system", [self.record])
        if is_last:
            raise RequestError(unknown_part(self.type).refusal)
        # As plain text it is never refused: an item such as a compaction is history, even before the first answer.
        return Message("system", [str(unknown_part(self.type))])


def _joined(items: list[Message]) -> Message:
    """One turn of the assistant's arrives as several items."""
    parts, calls = [part for item in items for part in item.parts], [call for item in items for call in item.calls]
    name = next((item.name for item in items if item.name), "")
    return Message("assistant", parts, "".join(item.reasoning for item in items), calls, name=name)


class _ToolChoice(DeclaredTool):
    type: str = "function"
    mode: Mode = "auto"

    def read_choice(self, declared: Iterable[DeclaredTool]) -> Choice:
        if self.type != "allowed_tools":
            return Choice("required", self.full_name)
        spaces = {tool.name for tool in self.tools if tool.type == "namespace" and not tool.tools}
        allowed = [*_flattened(self.tools), *(tool for tool in declared if tool.namespace in spaces)]
        return Choice(self.mode, allowed=frozenset(tool.full_name for tool in allowed))


class _CacheOptions(Lenient):
    prewarm: bool = False


class Body(Conversing):
    input: str | Annotated[Items[_Item], Field(min_length=1)]
    instructions: str = ""
    tools: Items[DeclaredTool] = Field(default_factory=list)
    tool_choice: Mode | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: Items[str] = Field(default_factory=list)
    top_logprobs: Count = 0
    prompt_cache_options: _CacheOptions = _CacheOptions()

    @property
    def cap(self) -> int | None:
        if self.prompt_cache_options.prewarm:
            return 0
        return super().cap if self.max_output_tokens is None else self.max_output_tokens

    @property
    def _items(self) -> list[_Item]:
        return [_Item(content=self.input)] if isinstance(self.input, str) else self.input

    def own_tools(self) -> dict[str, DeclaredTool]:
        """Those that the history defines too, by the name that the model knows each by."""
        declared = [*self.tools, *(tool for item in self._items for tool in item.tools)]
        return {tool.full_name: tool for tool in _flattened(declared) if tool.is_own}

    def _toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        for tool in _flattened(self.tools):
            if tool.is_own:
                toolbox.declare(tool.read(), deferred=tool.defer_loading)
            else:
                toolbox.declare_hosted(tool.type)
        if _SEARCH not in self.own_tools():
            toolbox.list_deferred()
        return toolbox

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        messages = [Message("system", [self.instructions])]
        given = self._items
        read = (item.read(toolbox, is_last=item is given[-1]) for item in given)
        for role, run in groupby(read, lambda message: message.role):
            items = list(run)
            messages += [_joined(items)] if role == "assistant" else items
        return messages

    def turn(self) -> Turn:
        toolbox, given = self._toolbox(), self.tool_choice
        messages = self._messages(toolbox)
        choice = Choice(given) if isinstance(given, str) else given.read_choice(self.own_tools().values())
        efforts = [item.reasoning.effort for item in self._items if item.reasoning]
        return Turn(
            messages=messages,
            parallel_calls=self.parallel_tool_calls,
            logprobs=self.top_logprobs if "message.output_text.logprobs" in self.include else None,
            **toolbox.turn_options(choice, messages),
            **self.turn_options(efforts[-1] if efforts else None),
        )
