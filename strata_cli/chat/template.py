"""A chat template, run in a sandbox, and what trying it out shows it can do."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.chat.conversation import EFFORTS, Json

# For a model that has none, such as a base model.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MOST_CHARACTERS = 64 * 2**20

_USER: Json = {"role": "user", "content": "probe-user"}
_ASSISTANT: Json = {"role": "assistant", "content": "probe-assistant", "reasoning_content": ""}
_SYSTEM: Json = {"role": "system", "content": "probe-system"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe_tool", "arguments": {"key": "probe-value"}}}
_ROUND_TRIP = [
    _USER,
    {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "probe-result", "tool_call_id": "a1b2c3d4e", "name": "probe_tool"},
]


class _GenerationTag(Extension):
    """transformers' {% generation %} only marks text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """As in transformers, and unlike Jinja's own, it doesn't escape HTML. Escapes would hide the seams in a text."""
    return json.dumps(value, ensure_ascii=False, **layout)


class Template:
    def __init__(self, source: str, bos_text: str, eos_text: str) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters |= {"tojson": _to_json, "from_json": json.loads}
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            "bos_token": bos_text,
            "eos_token": eos_text,
            "functions": "",  # FireFunction's template fails without these two
            "datetime": "",
        }
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise StrataError(
                f"The chat template has an error{line}: {error}\nPass a working one with --chat-template."
            ) from None
        if not source.strip():
            raise StrataError(
                "The chat template is empty.\nPass a working one with --chat-template, or leave that out."
            )

    def render(self, messages: list[Json], arguments: Mapping[str, Any], *, open_turn: bool = True) -> str:
        pieces, size = [], 0
        try:
            for piece in self._template.generate(
                {**arguments, "messages": messages, "add_generation_prompt": open_turn}
            ):
                pieces.append(piece)
                if (size := size + len(piece)) > _MOST_CHARACTERS:
                    _refuse(f"it makes more than {_MOST_CHARACTERS:,} characters")
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"The model's chat template refused this conversation: {error}") from None
        return "".join(pieces)

    def _try(self, messages: list[Json], *, open_turn: bool = True, **arguments: Any) -> str:
        try:
            return self.render(messages, arguments, open_turn=open_turn)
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
        histories = ([], [_SYSTEM], [_SYSTEM, _ASSISTANT], [_SYSTEM, *_ROUND_TRIP[1:]])
        return all(self._try(messages, tools=_TOOLS) for messages in histories)

    @cached_property
    def takes_assistant_first(self) -> bool:
        return all("probe-assistant" in self._try([*top, _ASSISTANT, _USER], tools=_TOOLS) for top in ([], [_SYSTEM]))

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._try([_USER], tools=_TOOLS)

    @cached_property
    def shows_calls(self) -> bool:
        return "probe-value" in self._try(_ROUND_TRIP, tools=_TOOLS)

    @cached_property
    def shows_results(self) -> bool:
        return "probe-result" in self._try(_ROUND_TRIP, tools=_TOOLS)

    @cached_property
    def turn_opening(self) -> str:
        """What the template adds to have the assistant speak."""
        return self._try([_USER]).removeprefix(self._try([_USER], open_turn=False))

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self.source:
            return []
        if self._try([_USER], reasoning_effort="probe"):  # it takes any word, and the model knows the usual three
            return ["low", "medium", "high"]
        return [effort for effort in EFFORTS[1:] if self._try([_USER], reasoning_effort=effort)]

    def nearest_effort(self, wanted: str) -> str | None:
        """Of those that the template accepts. A tie goes to the higher."""
        return min(self._efforts[::-1], key=lambda e: abs(EFFORTS.index(e) - EFFORTS.index(wanted)), default=None)
