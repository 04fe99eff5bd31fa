"""A conversation and what is asked of its next turn, in no API's dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.base.pictures import Picture
from strata_cli.base.sampling import Sampling
from strata_cli.engine.types.request import CacheScope

MAX_TOOLS = 1024  # of a request
TOOL_NAME = r"^[\w.:/-]{1,128}$"

Role = Literal["system", "user", "assistant", "tool"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Placeholder(str):
    """Text that tells the model what it misses. `refusal` tells the user, where the part is refused instead."""

    refusal: str

    def __new__(cls, what: str, reason: str, refusal: str) -> Self:
        text = super().__new__(cls, f"[{what} was left out here: {reason}.]")
        text.refusal = refusal
        return text


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Role
    parts: Sequence[str | Picture] = ()
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""  # of the call that a tool message answers
    name: str = ""  # of who spoke, in a chat of several


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    client_name: str | None = None  # what a call of it is reported as, if the model knows it by another name


@dataclass(frozen=True, kw_only=True)
class Turn:
    messages: Sequence[Message]
    continues: bool = False  # the last message is the assistant's, and the reply goes on from it
    tools: Sequence[Tool] = ()  # listed at the prompt's start
    loaded_tools: Sequence[Tool] = ()  # defined by a message, so that finding one leaves the prompt's start alone
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    allowed_tools: frozenset[str] | None = None  # the others stay in the prompt, and can't be called
    parallel_calls: bool = True
    schema: Json | None = None
    grammar: str | None = None  # of the answer, in place of a schema: a whole grammar in llguidance's Lark dialect
    effort: str | None = None  # one of EFFORTS, or None for the model's default
    thinking_budget: int | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    min_tokens: int = 0
    stops: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    logprobs: int | None = None
    ignore_eos: bool = False
    streamed: bool = True
    cache_scope: CacheScope = CacheScope()

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("There are no messages. Send at least one.")
        if any(message.calls and message.role != "assistant" for message in self.messages):
            raise RequestError("Only the assistant's messages can hold tool calls. Correct the role.")
        if self.continues and self.messages[-1].calls:
            raise RequestError("A message with tool calls can't be continued. Send the calls' results after it.")
        if self.effort not in (None, *EFFORTS):
            raise RequestError(f"The effort must be one of {', '.join(EFFORTS)}, not {self.effort!r}.")
        if self.schema is not None and self.grammar is not None:
            raise RequestError("A request can have a schema or a grammar, and not both.")
        names = {tool.name for tool in (*self.tools, *self.loaded_tools)}
        if unknown := (self._chosen_names or frozenset()) - names:
            raise RequestError(f"tool_choice names {min(unknown)[:128]!r}, which is not among the tools.")
        if self.tool_choice == "required" and not self.callable_tools:
            raise RequestError("tool_choice requires a call, and there are no tools.")

    @property
    def pictures(self) -> list[Picture]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Picture)]

    @property
    def forces_call(self) -> bool:
        return self.named_tool is not None or self.tool_choice == "required"

    @property
    def _chosen_names(self) -> frozenset[str] | None:
        return self.allowed_tools if self.named_tool is None else frozenset([self.named_tool])

    @property
    def callable_tools(self) -> list[Tool]:
        chosen = frozenset() if self.tool_choice == "none" else self._chosen_names
        return [tool for tool in (*self.tools, *self.loaded_tools) if chosen is None or tool.name in chosen]
