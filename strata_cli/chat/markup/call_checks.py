"""Last checks of a call's arguments, for what a grammar can't hold a model to."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jsonschema_rs

from strata_cli.base.errors import RequestError
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.layout import Layout


def _fetch_nothing(address: str) -> NoReturn:
    raise LookupError(address)


def validator_of(tool: Tool) -> "jsonschema_rs.Validator":
    try:
        return jsonschema_rs.validator_for(tool.parameters, retriever=_fetch_nothing, validate_formats=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise RequestError(
            f"The schema of {tool.name} can't be enforced: {cause}. Correct it, or turn strict off."
        ) from None


def fits_schema(arguments: str, tool: Tool) -> bool:
    try:
        return validator_of(tool).is_valid(json.loads(arguments))
    except ValueError:  # half of a surrogate pair, or a number of thousands of digits
        return False


def repeats_a_key(arguments: str) -> bool:
    """Where values are raw, a repeated key shows that markup inside a value was read as the start of another."""
    repeats: list[bool] = []

    def note(members: list[tuple[str, Any]]) -> None:
        repeats.append(len(dict(members)) < len(members))

    json.loads(arguments, object_pairs_hook=note, parse_int=str)
    return any(repeats)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)


def holds_markup(arguments: str, markup: Sequence[Layout]) -> bool:
    strings = _strings_in(json.loads(arguments, parse_int=str))
    return any(each.find(string) is not None for string in strings for each in markup)
