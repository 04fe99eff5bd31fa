"""The shape that a request asks its answer to have. Every server's spelling is taken on every API."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import MAX_NESTING, Json, nesting, parse_json
from strata_cli.grammar.schema_rules import MAX_SCHEMA_CHARACTERS
from strata_cli.grammar.user_grammars import from_choices, from_grammar, from_regex


@dataclass(frozen=True)
class Shape:
    field: str = ""
    schema: Json | None = None
    grammar: str | None = None


_Reader = Callable[[Any, str], Iterator[Shape]]  # takes a field's value and its name
_ANY_OBJECT = {"type": "object"}


def _expect(value: Any, kind: type, field: str, words: str) -> None:
    if not isinstance(value, kind):
        raise RequestError(f"{field} must be {words}.")


def _schema(value: Any, field: str) -> Iterator[Shape]:
    """It may be JSON in a string, or wrapped with a name as OpenAI has it."""
    schema = parse_json(value) if isinstance(value, str) and len(value) <= MAX_SCHEMA_CHARACTERS else value
    if isinstance(schema, dict) and schema.get("schema") is not None:
        schema = schema["schema"]
    _expect(schema, dict, field, "a JSON schema, as an object")
    if nesting(schema) > MAX_NESTING:
        raise RequestError(f"{field} nests deeper than the limit of {MAX_NESTING} levels.")
    yield Shape(field, schema if schema.keys() - {"name", "description", "strict", "schema"} else _ANY_OBJECT)


def _grammar(value: Any, field: str) -> Iterator[Shape]:
    _expect(value, str, field, "a grammar in GBNF or Lark, as a string")
    if value.strip():
        yield Shape(field, grammar=from_grammar(value, field))


def _regex(value: Any, field: str) -> Iterator[Shape]:
    _expect(value, str, field, "a regular expression, as a string")
    yield Shape(field, grammar=from_regex(value, field))


def _choices(value: Any, field: str) -> Iterator[Shape]:
    if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
        raise RequestError(f"{field} must be a list of strings, with at least one.")
    yield Shape(field, grammar=from_choices(value, field))


def _any_object(value: Any, field: str) -> Iterator[Shape]:
    if value:
        yield Shape(field, _ANY_OBJECT)


def _refused(value: Any, field: str) -> Iterator[Shape]:
    raise RequestError(f"{field} isn't supported. Ask for a shape with a JSON schema, a grammar or a regex.")


def _members(**readers: _Reader) -> _Reader:
    def read(value: Any, field: str) -> Iterator[Shape]:
        _expect(value, dict, field, "an object")
        for name, reader in readers.items():
            if value.get(name) not in (None, ""):
                yield from reader(value[name], f"{field}.{name}".lstrip("."))

    return read


def _format(value: Any, field: str) -> Iterator[Shape]:
    _expect(value, dict, field, "an object")
    if (kind := value.get("type")) not in (None, "text", "json_object", "json_schema"):
        raise RequestError(f"{field}.type must be text, json_object or json_schema, not {str(kind)[:40]!r}.")
    yield from _any_object(kind not in (None, "text"), field)
    yield from _members(json_schema=_schema, schema=_schema, value=_schema, grammar=_grammar)(value, field)


def _ollamas_format(value: Any, field: str) -> Iterator[Shape]:
    return _any_object(True, field) if value == "json" else _schema(value, field)


_VLLM = {"json": _schema, "regex": _regex, "choice": _choices, "grammar": _grammar, "structural_tag": _refused}
SHAPE_FIELDS: dict[str, _Reader] = {
    "response_format": _format,
    "output_format": _format,
    "output_config": _members(format=_format),
    "text": _members(format=_format),
    "json_schema": _schema,
    "response_schema": _schema,
    "format": _ollamas_format,
    "grammar": _grammar,
    "ebnf": _grammar,
    "regex": _regex,
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choices,
    "guided_grammar": _grammar,
    "structured_outputs": _members(**_VLLM, json_object=_any_object),
    "guided_decoding": _members(**_VLLM, json_object=_any_object),
    "structural_tag": _refused,
}


def shape_of(body: Json) -> Shape:
    asked = list(_members(**SHAPE_FIELDS)(body, ""))
    exact = [shape for shape in asked if shape.schema is not _ANY_OBJECT]
    for other in exact[1:]:
        if (other.schema, other.grammar) != (exact[0].schema, exact[0].grammar):
            raise RequestError(f"{exact[0].field} and {other.field} ask for different shapes. Send one of them.")
    return next(iter(exact or asked), Shape())
