"""Messages as Chat Completions has them. A picture may also be a file's path, or its bytes."""

import base64
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBytes, StrictStr

from strata_cli._api.values import Checked, as_json, checked
from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture, read_picture
from strata_cli.base.text import encodable
from strata_cli.chat.conversation import Message, ToolCall


class _Text(Checked):
    type: Literal["text"]
    text: StrictStr

    def read(self) -> str:
        return encodable(self.text)


class _Image(Checked):
    type: Literal["image"]
    image: StrictBytes | Path

    def read(self) -> Picture:
        return Picture(self.image) if isinstance(self.image, bytes) else read_picture(self.image)


class _Url(Checked):
    url: str
    detail: str = "auto"  # the model's projector decides the resolution


class _ImageUrl(Checked):
    type: Literal["image_url"]
    image_url: _Url | str

    def read(self) -> Picture:
        url = self.image_url if isinstance(self.image_url, str) else self.image_url.url
        head, _, data = url.partition(",")
        if not head.lower().startswith("data:"):
            raise RequestError('Strata fetches no URLs. Send a data URL, or {"type": "image", "image": PATH_OR_BYTES}.')
        try:
            return Picture(base64.b64decode(data))
        except ValueError:
            raise RequestError("A picture's data is not valid base64.") from None


class _Called(Checked):
    name: str
    arguments: Any = "{}"


class _Call(Checked):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called

    def read(self) -> ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(as_json(arguments, "A call's arguments"), ensure_ascii=False)
        return ToolCall(self.function.name, encodable(arguments), self.id)


class _Message(Checked):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: StrictStr | list[Annotated[_Text | _Image | _ImageUrl, Field(discriminator="type")]] | None = None
    name: str = ""
    reasoning_content: StrictStr = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""


def read_message(entry: Any) -> Message:
    given = checked(_Message, entry, "A message")
    if given.content is None and not given.tool_calls:
        raise RequestError("A message needs content: text, or a list of parts.")
    content = given.content or ""
    parts = [encodable(content)] if isinstance(content, str) else [part.read() for part in content]
    role = "system" if given.role == "developer" else given.role
    calls = [call.read() for call in given.tool_calls]
    return Message(role, parts, encodable(given.reasoning_content), calls, given.tool_call_id, given.name)
