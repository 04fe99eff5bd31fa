"""Checks the dicts and lists that a caller passes, as a server checks a request's body."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import MAX_NESTING, nesting
from strata_cli.base.text import encodable_json


class Checked(BaseModel):
    """Takes None as a key left out. An unknown key is refused unless it is empty, as those that SDKs add are."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_is_empty(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if (value is not None if key in cls.model_fields else value)}


Kind = TypeVar("Kind", bound=BaseModel)


def checked(kind: type[Kind], value: Any, what: str) -> Kind:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        mistake = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's, the one that got furthest
        place = ".".join(str(step) for step in mistake["loc"] if "[" not in str(step))
        reason = "it is not a key that can be sent" if mistake["type"] == "extra_forbidden" else mistake["msg"]
        raise RequestError(f"{what} is not valid{f' at {place}' if place else ''}: {reason}.") from None


def as_json(value: Any, what: str) -> Any:
    """A copy that holds only JSON's types."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{what} must be JSON: {error}.") from None
    if nesting(copy) > MAX_NESTING:
        raise RequestError(f"{what} nests deeper than the limit of {MAX_NESTING} levels.")
    return encodable_json(copy)
