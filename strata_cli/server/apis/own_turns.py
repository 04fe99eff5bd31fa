"""POST /_strata/turn, for the chat app: a turn comes whole, and its events go back whole."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError, ValidatorFunctionWrapHandler, field_validator

from strata_cli.base.json_values import Json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.clients.wire import TurnBody, dump_event
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.request import Request
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame


class Body(TurnBody):
    @field_validator("turn", mode="wrap")
    @classmethod
    def _refuse_briefly(cls, given: Any, read: ValidatorFunctionWrapHandler) -> Any:
        """Describing every wrong item of a long list would take far more memory than the list."""
        try:
            return read(given)
        except ValidationError:
            raise ValueError("it is not what this version of Strata sends. Other programs use /v1") from None

    @property
    def stream(self) -> bool:
        return self.turn.streamed


class _Writer(Writer):
    def frames(self, index: int, events: list[Event]) -> Iterable[str]:
        return (frame(dump_event(event)) for event in events)

    def failure(self, error: ApiError) -> Iterable[str]:
        return self.frames(0, [Finish(FinishReason.FAILED, error.message, refused=error.status == 400)])

    def whole(self, replies: list[CollectedReply]) -> Json:
        return {"events": [dump_event(event) for event in replies[0].events]}


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    return [model.prepare(body.turn)], _Writer()
