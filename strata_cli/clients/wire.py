"""The private routes, and what Strata's own commands send on them. Both ends are always of one version."""

from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_core import to_json

from strata_cli.base.json_values import Json
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import encodable, encodable_json
from strata_cli.chat.conversation import Turn
from strata_cli.engine.types.events import Event

STATUS_ROUTE, LOAD_ROUTE, TURN_ROUTE = "/_strata/status", "/_strata/load", "/_strata/turn"

_EVENT_TYPES = {kind.__name__: kind for kind in get_args(Event)}
_BYTES_AS_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class TurnBody(BaseModel):
    """A turn goes whole, so a server's reply is the one that a model in the caller's own process would give."""

    model_config = _BYTES_AS_BASE64 | ConfigDict(defer_build=True)

    model: str
    turn: Turn


def model_changes(options: EngineOptions) -> dict[str, str]:
    """The settings that change what a model answers, by their flags. A server's status has them."""
    values = {
        "--chat-template": options.chat_template,
        "--mmproj": options.mmproj,
        "--lora": options.lora,
        "--rope-scale": options.rope_scale,
    }
    return {flag: encodable(str(value)) for flag, value in values.items() if value is not None}


def dump_turn(model: str, turn: Turn) -> bytes:
    fields = TurnBody.model_construct(model=model, turn=turn).model_dump(mode="json")
    return to_json(encodable_json(fields), inf_nan_mode="strings")  # a banned token's bias is minus infinity


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    """For a list of one event, since a bare dataclass takes no config."""
    kind: Any = list
    return TypeAdapter(kind[_EVENT_TYPES[name]], config=_BYTES_AS_BASE64)


def dump_event(event: Event) -> Json:
    name = type(event).__name__
    return {"type": name, "fields": _adapter(name).dump_python([event], mode="json")[0]}


def load_event(dumped: Json) -> Event:
    event: Event = _adapter(dumped["type"]).validate_python([dumped["fields"]])[0]
    return event
