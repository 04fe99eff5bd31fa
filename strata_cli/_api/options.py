"""The options of a reply, turned into what the engine is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, Field, PydanticUserError

from strata_cli._api.values import Checked, as_json, checked
from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json
from strata_cli.base.sampling import Sampling
from strata_cli.chat.conversation import MAX_TOOLS, TOOL_NAME, Message, Tool, Turn
from strata_cli.engine.types.request import Request
from strata_cli.grammar.schema_rules import json_rule
from strata_cli.grammar.user_grammars import from_choices, from_grammar, from_regex

Schema = Mapping[str, Any] | type[BaseModel]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_SHAPES = ("schema", "grammar", "regex", "choices")


class Options(TypedDict, total=False):
    max_tokens: int | None
    stop: str | Sequence[str]
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    effort: str | None
    thinking_budget: int | None
    schema: Schema | None
    grammar: str | None
    regex: str | None
    choices: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class _Function(Checked):
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: Any = None
    strict: bool = False

    def read(self) -> Tool:
        tool = Tool(self.name, self.description, strict=self.strict)
        if not self.parameters:
            return tool
        return replace(tool, parameters=_json_schema(self.parameters, f"The parameters of {self.name}"))


class _Tool(Checked):
    type: Literal["function"] = "function"
    function: _Function


class _Values(Checked):
    """Every option but the schema, which may be a class."""

    max_tokens: int | None = None
    stop: str | list[str] = ""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    effort: str | None = None
    thinking_budget: int | None = None
    grammar: str | None = None
    regex: str | None = None
    choices: list[str] | None = Field(None, min_length=1)
    tools: list[_Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True

    def lark(self) -> str | None:
        if self.choices:
            return from_choices(self.choices, "choices")
        if self.regex is not None:
            return from_regex(self.regex, "regex")
        return None if self.grammar is None else from_grammar(self.grammar, "grammar")

    def read_tools(self) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for tool in (each.function.read() for each in self.tools):
            if tools.setdefault(tool.name, tool) != tool:
                raise RequestError(f"Two different tools are named {tool.name}. Give each a name of its own.")
        return list(tools.values())


def _schema_of_model(model: type[BaseModel]) -> Json:
    """Other keys are ruled out unless the class keeps them, or a reply could go on with keys that are then dropped."""
    schema = model.model_json_schema()
    for definition in (schema, *schema.get("$defs", {}).values()):
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema


def _json_schema(schema: Any, what: str) -> Json:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            schema = _schema_of_model(schema)
        except PydanticUserError as error:
            raise RequestError(f"{what} can't be written as a JSON schema: {error.message}.") from None
    if not isinstance(schema, Mapping):
        raise RequestError(f"{what} must be a JSON schema as a dict, or the class of a pydantic model.")
    return dict(as_json(dict(schema), what))


class Asked:
    """The options of one call, checked once for all of its prompts."""

    def __init__(self, options: Options) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected option {name!r}; the options are {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if len(shapes := [name for name in _SHAPES if name in given]) > 1:
            raise RequestError(f"{shapes[0]} and {shapes[1]} each ask for a shape. Pass one of them.")
        self.schema: Schema | None = given.pop("schema", None)
        self._values = values = checked(_Values, given, "An option")
        self._json_schema = None if self.schema is None else _json_schema(self.schema, "The schema")
        self._grammar, self._tools = self._values.lark(), self._values.read_tools()
        stop = values.stop or ()
        self._common: dict[str, Any] = {
            "max_tokens": values.max_tokens,
            "stops": [stop] if isinstance(stop, str) else list(stop),
            "sampling": Sampling(**{name: getattr(values, name) for name in _SAMPLING if name in given}),
        }

    def completion(self, tokens: list[int]) -> Request:
        if self._tools or self._values.tool_choice not in ("auto", "none"):
            raise RequestError('Tools need a chat. Pass the prompt as [{"role": "user", "content": ...}].')
        grammar = self._grammar
        if self._json_schema is not None:
            grammar = f"start: {json_rule(self._json_schema, 'The schema', strict=True)}"
        return Request(prompt=tokens, grammar=grammar, **self._common)

    def turn(self, messages: list[Message]) -> Turn:
        choice = self._values.tool_choice
        return Turn(
            messages=messages,
            tools=self._tools,
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            named_tool=choice.function.name if isinstance(choice, _Tool) else None,
            parallel_calls=self._values.parallel_tool_calls,
            schema=self._json_schema,
            grammar=self._grammar,
            effort=self._values.effort,
            thinking_budget=self._values.thinking_budget or None,
            **self._common,
        )
