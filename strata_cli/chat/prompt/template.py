"""A chat template, run in a sandbox, and what trying it out shows it can do."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache, cached_property
from typing import Any

import jinja2

from strata_cli.base.cancellation import stop_if_cancelled
from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.json_values import Json, parse_json
from strata_cli.chat.conversation import EFFORTS
from strata_cli.chat.prompt.sandbox import compile_template

# For a model that has none, such as a base model.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MOST_CHARACTERS = 64 * 2**20

_USER: Json = {"role": "user", "content": "probe-user"}
_ASSISTANT: Json = {"role": "assistant", "content": "probe-assistant", "reasoning_content": ""}
_SYSTEM: Json = {"role": "system", "content": "probe-system"}
_DEFINITIONS = {"Probe": {"type": "string", "description": "probe-definition"}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "integer", "description": "A key."}}}
PROBE_ARGUMENTS = {"key": 31415926}  # a number, since notations differ most in how they quote strings


def _tools(parameters: Json) -> list[Json]:
    return [
        {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": parameters}}
    ]


def _exchange(*arguments: Json, text: str = "") -> list[Json]:
    """A message with calls, and their results."""
    functions = {f"a1b2c3d4{n}": {"name": "probe_tool", "arguments": each} for n, each in enumerate(arguments)}
    calls = [{"id": id_, "type": "function", "function": function} for id_, function in functions.items()]
    thoughts = {"reasoning_content": text and "probe-thought"} | ({"thinking": "probe-thought"} if text else {})
    results = [
        {"role": "tool", "content": "probe-result", "tool_call_id": id_, "name": "probe_tool"} for id_ in functions
    ]
    return [{"role": "assistant", "content": text, "tool_calls": calls, **thoughts}, *results]


_TOOLS = _tools(_PARAMETERS)
_ROUND_TRIP = [_USER, *_exchange(PROBE_ARGUMENTS)]
_PROBE_VALUE = str(PROBE_ARGUMENTS["key"])


def _with_parts(messages: list[Json], roles: set[str]) -> list[Json]:
    """Gives the text of these roles' messages as a list of one part."""
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if message["role"] in roles and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _with_thinking_block(message: Json) -> Json:
    """Gives a message's reasoning as the first part of its content."""
    if not message.get("reasoning_content"):
        return message
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": message["reasoning_content"]}, *parts]}


def template_in(text: str) -> str:
    """The text itself, or the template that it holds if it is a chat_template.json or a tokenizer_config.json."""
    saved = parse_json(text)
    if not isinstance(saved, dict | list | str):
        return text
    found = saved.get("chat_template") if isinstance(saved, dict) else saved
    if isinstance(found, list):  # several, by name
        named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(named, {}).get("template")
    if not isinstance(found, str):
        raise StrataError("The chat template is JSON, with no default chat_template in it.\nPass a .jinja file.")
    return found


class Template:
    def __init__(self, source: str, bos_text: str, eos_text: str) -> None:
        self.source = source
        self._efforts = cache(self._find_efforts)
        try:
            self._template = compile_template(source, bos_text, eos_text)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise StrataError(
                f"The chat template has an error{line}: {error}\nPass a working one with --chat-template."
            ) from None
        if not source.strip():
            raise StrataError(
                "The chat template is empty.\nPass a working one with --chat-template, or leave that out."
            )
        self._roles_with_parts: set[str] = set()
        self._takes_thinking_blocks = False
        if self._needs_parts([_USER], "user"):  # as some vision models' templates do
            self._roles_with_parts.add("user")
            histories = {"system": [_SYSTEM, _USER], "assistant": [_USER, _ASSISTANT, _USER], "tool": _ROUND_TRIP}
            self._roles_with_parts |= {role for role, history in histories.items() if self._needs_parts(history, role)}
        self._takes_thinking_blocks = self._needs_thinking_blocks()

    def _needs_thinking_blocks(self) -> bool:
        """Whether earlier reasoning is shown only if it is a part of the content, as in Ministral's template."""
        thought = _ASSISTANT | dict.fromkeys(REASONING_KEYS, "probe-thought")
        as_field, as_block = (self._try([_USER, each]) for each in (thought, _with_thinking_block(thought)))
        is_printed_raw = "'type'" in as_block or '"type"' in as_block
        return "probe-thought" not in as_field and "probe-thought" in as_block and not is_printed_raw

    def _needs_parts(self, history: list[Json], role: str) -> bool:
        """Whether the role's text is shown only if it is given as a list of parts."""
        text = next(message["content"] for message in history if message["role"] == role)
        return text not in self._try(history) and text in self._try(_with_parts(history, {role}))

    def check_shows_messages(self) -> None:
        """One that raises an error for the probe is let through: it will give each request its own reason."""
        try:
            prompt = self.render([dict(_USER)], {})
        except RequestError:
            return
        if "probe-user" not in prompt:
            raise StrataError(
                f"The chat template leaves the user's message out of the prompt. It begins {self.source[:40]!r}.\n"
                "Pass a Jinja template with --chat-template."
            )

    def render(self, messages: list[Json], arguments: Mapping[str, Any]) -> str:
        if self._roles_with_parts:
            messages = _with_parts(messages, self._roles_with_parts)
        if self._takes_thinking_blocks:
            messages = list(map(_with_thinking_block, messages))
        pieces, size = [], 0
        try:
            for piece in self._template.generate({**arguments, "messages": messages, "add_generation_prompt": True}):
                stop_if_cancelled()
                pieces.append(piece)
                if (size := size + len(piece)) > _MOST_CHARACTERS:
                    raise jinja2.TemplateError(f"it makes more than {_MOST_CHARACTERS:,} characters")
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The model's chat template refused this conversation: {error}") from None
        return "".join(pieces)

    def _try(self, messages: list[Json], **arguments: Any) -> str:
        try:
            return self.render(deepcopy(messages), deepcopy(arguments))
        except RequestError:
            return ""

    @cached_property
    def takes_system(self) -> bool:
        return "probe-system" in self._try([_SYSTEM, _USER])

    @cached_property
    def takes_late_system(self) -> bool:
        text = self._try([_USER, _ASSISTANT, _SYSTEM, _USER])
        return 0 <= text.find("probe-assistant") < text.find("probe-system")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._try([_USER, _USER]).count("probe-user") == 2

    @cached_property
    def takes_no_user(self) -> bool:
        histories: tuple[list[Json], ...] = ([], [_SYSTEM], [_SYSTEM, _ASSISTANT], [_SYSTEM, *_ROUND_TRIP[1:]])
        return all(self._try(messages, tools=_TOOLS) for messages in histories)

    @cached_property
    def takes_assistant_first(self) -> bool:
        return all("probe-assistant" in self._try([*top, _ASSISTANT, _USER], tools=_TOOLS) for top in ([], [_SYSTEM]))

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._try([_USER], tools=_TOOLS)

    @cached_property
    def shows_definitions(self) -> bool:
        return "probe-definition" in self._try([_USER], tools=_tools(_PARAMETERS | {"$defs": _DEFINITIONS}))

    @cached_property
    def round_trip(self) -> str:
        """A question, a call with PROBE_ARGUMENTS and its result."""
        return self._try(_ROUND_TRIP, tools=_TOOLS)

    @property
    def shows_calls(self) -> bool:
        return _PROBE_VALUE in self.round_trip

    @property
    def shows_results(self) -> bool:
        return "probe-result" in self.round_trip

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return _PROBE_VALUE in self._try([_USER, *_exchange({"key": 1}, PROBE_ARGUMENTS)], tools=_TOOLS)

    @cached_property
    def takes_text_with_calls(self) -> bool:
        text = self._try([_USER, *_exchange(PROBE_ARGUMENTS, text="probe-assistant")], tools=_TOOLS)
        return _PROBE_VALUE in text and 0 <= text.find("probe-assistant") < text.find("probe-result")

    @cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self._try([*_ROUND_TRIP, _USER], tools=_TOOLS))

    @cached_property
    def takes_empty_answer(self) -> bool:
        return bool(self._try([_USER, _ASSISTANT | {"content": ""}, _USER]))

    @cached_property
    def between_turns(self) -> str:
        """What it writes after an answer and before the user's next words."""
        text = self._try([_USER, _ASSISTANT, {"role": "user", "content": "probe-next"}])
        between, found, _ = text.partition("probe-assistant")[2].partition("probe-next")
        return between if found else ""

    def first_prompt(self, arguments: Mapping[str, Any]) -> str:
        return self._try([_USER], **arguments)

    def _find_efforts(self, argument: str) -> list[str]:
        if argument not in self.source:
            return []
        if self.first_prompt({argument: "probe"}):  # it takes any word: the usual three, and those that it names
            named = [effort for effort in EFFORTS[1:] if f"'{effort}'" in self.source or f'"{effort}"' in self.source]
            return [effort for effort in EFFORTS if effort in ("low", "medium", "high", *named)]
        return [effort for effort in EFFORTS[1:] if self.first_prompt({argument: effort})]

    def nearest_effort(self, wanted: str, argument: str) -> str | None:
        """Of those that the template accepts in an argument. A tie goes to the higher."""
        efforts = self._efforts(argument)[::-1]
        return min(efforts, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)), default=None)
