"""The bodies of Ollama's POST /api/chat and /api/generate."""

import re
import time
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.chat.conversation import Message, Turn
from strata_cli.server.apis.chat_input import ChatMessage, ChatTool, toolbox_of
from strata_cli.server.apis.content import picture_part
from strata_cli.server.apis.field_types import Count, Items, spelled
from strata_cli.server.apis.fields import Conversing
from strata_cli.server.apis.tools import Choice

_NO_TIME = re.compile(r"(0+(\.0*)?(ns|us|ms|s|m|h)?)+")


class OllamaFields(Conversing):
    stream: bool = True
    num_predict: int = -1
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    _read_at: float = PrivateAttr(default_factory=time.perf_counter)

    @model_validator(mode="wrap")
    @classmethod
    def _with_options(cls, data: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        """Ollama keeps in `options` what the other APIs have at the top, under the same names."""
        options = data.get("options") or {}
        if not isinstance(options, dict):
            raise RequestError("options must be an object.")
        return read(options | data)

    @property
    def cap(self) -> int | None:
        return self.num_predict if self.num_predict > 0 else super().cap

    @property
    def seconds_since_read(self) -> float:
        return time.perf_counter() - self._read_at

    @property
    def keeps_model(self) -> bool:
        return not _NO_TIME.fullmatch(str(self.keep_alive)[:32])

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def turn_options(self, later_effort: str | None = None) -> dict[str, Any]:
        effort = "none" if self.think is False else self.think if isinstance(self.think, str) else None
        options = super().turn_options(effort)
        options["logprobs"] = self.alternatives
        if self.think is True:
            options["template_arguments"] |= {"enable_thinking": True}
        return options


class _Message(ChatMessage):
    reasoning_content: str = spelled("thinking", "reasoning_content", default="")
    name: str = spelled("tool_name", "name", default="")

    @field_validator("role", mode="before")
    @classmethod
    def _in_any_case(cls, role: Any) -> Any:
        return role.lower() if isinstance(role, str) else role


def _paired_by_name(message: Message) -> Message:
    """Most clients send no ids. A result then answers the first open call of the tool that it names, or of any."""
    calls = [replace(call, id=call.name) for call in message.calls]
    return replace(message, calls=calls, call_id=message.name if message.role == "tool" else "")


class ChatBody(OllamaFields):
    messages: Items[_Message] = Field(default_factory=list)
    tools: Items[ChatTool] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def turn(self) -> Turn:
        messages = [message.read() for message in self.messages]
        if not any(message.call_id for message in messages):
            messages = list(map(_paired_by_name, messages))
        last = messages[-1]
        if last.role == "assistant" and len(messages) > 1 and not (any(last.parts) or last.calls):
            last = messages[-2]  # chat apps add an empty message, which the reply is to fill
            messages.pop()
        continues = last.role == "assistant" and not last.calls
        tools = toolbox_of(self.tools).turn_options(Choice())
        return Turn(messages=messages, continues=continues, **tools, **self.turn_options())


class GenerateBody(OllamaFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = Field(default_factory=list)
    raw: bool = False
    template: str = ""
    context: Items[int] = Field(default_factory=list)

    @model_validator(mode="after")
    def _refuse_what_would_be_dropped(self) -> Self:
        if self.template:
            raise RequestError("template isn't supported. Serve with --chat-template, or send the prompt as raw.")
        if self.context:
            raise RequestError("context isn't supported. Send the whole conversation to /api/chat.")
        if self.is_bare and (self.images or self.system):
            raise RequestError("system and images can't be used with raw or with a suffix. Leave them out.")
        return self

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_bare(self) -> bool:
        """Whether the prompt goes to the model with no chat template."""
        return self.raw or bool(self.suffix)

    def turn(self) -> Turn:
        system = [Message("system", [self.system])] if self.system else []
        question = Message("user", [*map(picture_part, self.images), self.prompt])
        return Turn(messages=[*system, question], **self.turn_options())
