"""The tools of a request, in no API's dialect."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json, parse_json
from strata_cli.chat.conversation import MAX_TOOLS, TOOL_NAME, Message, Tool

ToolName = Annotated[str, Field(pattern=TOOL_NAME)]
Mode = Literal["auto", "none", "required"]

# A custom tool takes free text. To the model it is a function with one string.
_CUSTOM_INPUT = "input"
# The client runs these, but only their vendor's models know their parameters.
_BUILT_IN = ("bash", "text_editor", "computer", "browser", "memory", "local_shell", "shell", "apply_patch")


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Tool:
    tool = Tool(name, description, strict=strict)
    return replace(tool, parameters=parameters) if parameters else tool


def custom_tool(name: str, description: str, syntax: str, grammar: str) -> Tool:
    if grammar:
        description += f"\n\nThe input follows this {'regex' if syntax == 'regex' else 'grammar'}:\n{grammar}"
    text = {"type": "string"} | ({"pattern": f"^(?:{grammar})$"} if grammar and syntax == "regex" else {})
    return Tool(name, description, {"type": "object", "properties": {_CUSTOM_INPUT: text}, "required": [_CUSTOM_INPUT]})


def custom_arguments(text: str) -> str:
    return json.dumps({_CUSTOM_INPUT: text})


def custom_input(arguments: str) -> str:
    """The text of a whole call, whatever the model named it."""
    given = parse_json(arguments)
    texts = {name: value for name, value in given.items() if isinstance(value, str)} if isinstance(given, dict) else {}
    return texts.get(_CUSTOM_INPUT, max(texts.values(), key=len, default=arguments if given else ""))


@dataclass(frozen=True)
class Choice:
    mode: Mode = "auto"
    named: str | None = None
    allowed: frozenset[str] | None = None


class Toolbox:
    """A deferred tool is defined in the message that first brings it up, so the prompt's start never changes."""

    def __init__(self) -> None:
        self._listed: dict[str, Tool] = {}
        self._deferred: dict[str, Tool] = {}
        self._loaded: dict[str, Tool] = {}
        self._withdrawn: set[str] = set()
        self._hosted: list[str] = []

    def declare(self, tool: Tool, *, deferred: bool = False) -> None:
        if (self._listed.get(tool.name) or self._deferred.get(tool.name) or tool) != tool:
            raise RequestError(f"Two different tools are named {tool.name}. Give each a name of its own.")
        (self._deferred if deferred else self._listed)[tool.name] = tool

    def declare_hosted(self, kind: str, name: str = "") -> None:
        """Of any type that is not the client's own."""
        if kind.startswith(_BUILT_IN):
            raise RequestError(
                f"The built-in tool {kind[:64]} ({(name or kind)[:64]}) is known only to its vendor's models. "
                "Declare it as a tool of your own, with a schema."
            )
        self._hosted.append((name or kind)[:64])

    def list_deferred(self) -> None:
        """For when nothing here could search for them."""
        self._listed |= self._deferred
        self._deferred = {}

    def load(self, tool: Tool) -> str:
        """What to tell the model, in the place where the tool is brought up."""
        self._withdrawn.discard(tool.name)
        if tool in (self._listed.get(tool.name), self._loaded.get(tool.name)):
            return f"The tool {tool.name} can be called."
        self._loaded[tool.name] = tool
        definition = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return f"This tool can now be called like the others:\n{json.dumps(definition, ensure_ascii=False)}"

    def load_named(self, name: str) -> str:
        tool = self._deferred.get(name) or self._listed.get(name) or self._loaded.get(name)
        return self.load(tool) if tool else f"The tool {name} is not available."

    def withdraw(self, name: str) -> str:
        self._withdrawn.add(name)
        return f"The tool {name} can no longer be called."

    def _refuse_hosted(self, chosen: Iterable[str], own: Sequence[str]) -> None:
        """Beside the client's own tools they are skipped. Alone, the model would invent their results."""
        needed = [name for name in self._hosted if not own or (name in chosen and name not in own)]
        if needed:
            raise RequestError(
                f"{', '.join(dict.fromkeys(needed[:4]))} is a hosted tool, and this server runs no tools itself. "
                "Give the model a tool that the client runs, such as one from an MCP server."
            )

    def turn_options(self, choice: Choice, history: Iterable[Message] = ()) -> dict[str, Any]:
        """Call it once the messages are read. A tool that was called stays callable if its definition is cut."""
        called = (call.name for message in history for call in message.calls)
        chosen = {choice.named} if choice.named is not None else set(choice.allowed or ())
        loaded = {name: self._deferred[name] for name in called if name in self._deferred} | self._loaded
        unseen = {name: tool for name, tool in self._deferred.items() if name not in self._loaded}
        listed = self._listed | {name: tool for name, tool in unseen.items() if name in chosen or not self._listed}
        own = [*listed, *(name for name in loaded if name not in listed)]
        if len(own) > MAX_TOOLS:
            raise RequestError(f"A request can have up to {MAX_TOOLS:,} tools. Leave some out, or defer them.")
        allowed = None if choice.allowed is None else choice.allowed - (set(self._hosted) - set(own))
        self._refuse_hosted(() if allowed else chosen, own)
        if self._withdrawn:
            allowed = frozenset(own if allowed is None else allowed) - self._withdrawn
        return {
            "tools": list(listed.values()),
            "loaded_tools": [loaded[name] for name in own[len(listed) :]],
            "tool_choice": choice.mode,
            "named_tool": choice.named,
            "allowed_tools": allowed,
        }
