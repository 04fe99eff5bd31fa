"""Whatever answers in a chat: a model loaded here, or one that a server already has."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Protocol, Self

from strata_cli.base.pictures import MAX_PICTURES, Picture
from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Message, Turn
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types.events import Event


class Replying(Protocol):
    """Events that end in a Finish, even once cancelled."""

    def __iter__(self) -> Iterator[Event]: ...
    def cancel(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...


class Responder(Protocol):
    name: str
    context: int
    sees_pictures: bool

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        """Raises StrataError if the turn is refused. `reporter` is shown any wait for the model to load again."""

    def count_tokens(self, part: str | Picture) -> int:
        """The tokens in a prompt of one user's message that holds only `part`, the template's included."""

    def close(self) -> None: ...


class LocalResponder:
    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self.name = model.name
        self.context = model.engine.info.plan.context
        self.sees_pictures = model.engine.info.sees_pictures

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        is_down = self._model.engine.state in ("stopped", "loading")
        with reporter.task(f"Loading {self.name}") if is_down else nullcontext():
            return EventStream(self._model.engine, self._model.prepare(turn))

    def count_tokens(self, part: str | Picture) -> int:
        return self._model.count_tokens(Turn(messages=[Message("user", [part])]))

    def close(self) -> None:
        self._model.close()


def report_unsent_pictures(turn: Turn, responder: Responder, tell: Callable[[str], None]) -> None:
    """Tells the user if the model gets a placeholder in place of any of the chat's pictures."""
    count = len(turn.pictures)
    if count and not responder.sees_pictures:
        tell(f"{responder.name} can't see pictures, so it answers without those in this chat.")
    elif count > MAX_PICTURES:
        tell(f"This chat has {count} pictures, and the limit is {MAX_PICTURES}, so the older ones are not sent.")
