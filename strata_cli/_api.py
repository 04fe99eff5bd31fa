"""The public Python API. Import it from `strata_cli`."""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict, Unpack

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.base.settings import resolve
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.chat.conversation import Message, Role, Turn
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types import events
from strata_cli.engine.types.events import FinishReason
from strata_cli.engine.types.request import CacheScope, Request

__all__ = ["Finish", "FinishReason", "Model", "Reply", "StrataError", "Stream", "open_model"]

# Text to complete, token ids to complete, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content")


class _LoggingReporter(Reporter):
    def notice(self, text: str) -> None:
        logging.getLogger("strata_cli").warning("%s", text)


class _Options(TypedDict, total=False):
    max_tokens: int | None
    stop: str | Sequence[str]
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    effort: str | None
    thinking_budget: int | None


@dataclass(frozen=True, kw_only=True)
class Finish:
    """Why a reply ended. `detail` is the stop string, the error, or what was passed to `Stream.stop`."""

    reason: FinishReason
    detail: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    finish: Finish


class Stream:
    """A reply that is being written. Iterating gives the answer's text, piece by piece."""

    def __init__(self, source: EventStream, model: "Model") -> None:
        self._source = source
        self._model = model  # which would close if nothing held it
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._stopped: tuple[FinishReason, str | None] | None = None
        self._finish: Finish | None = None

    def __iter__(self) -> Iterator[str]:
        for event in self._source:
            if isinstance(event, events.Finish):
                reason, detail = self._stopped or (event.reason, event.detail)
                counts = {name: getattr(event, name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")}
                self._finish = Finish(reason=reason, detail=detail, **counts)
            elif isinstance(event, events.Reasoning) and not self._stopped:
                self._reasoning.append(event.text)
            elif isinstance(event, events.Text) and not self._stopped:
                self._text.append(event.text)
                yield event.text

    def stop(self, reason: FinishReason = FinishReason.CANCELLED, detail: str | None = None) -> None:
        """Ends the reply at the text given out so far, for a reason of the caller's. It does nothing after the end."""
        self._stopped = self._stopped or (FinishReason(reason), detail)
        self._source.cancel()

    def result(self) -> Reply:
        """Waits for the end, and returns the whole reply."""
        while self._finish is None:
            next(iter(self), None)
        return Reply(text="".join(self._text), reasoning="".join(self._reasoning), finish=self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _message(entry: Any) -> Message:
    if not isinstance(entry, Mapping) or entry.get("role") not in _ROLES or not isinstance(entry.get("content"), str):
        raise RequestError(f"A message needs a role ({', '.join(_ROLES)}) and text as its content.")
    for key, value in entry.items():
        if value and key not in _MESSAGE_KEYS:
            raise RequestError(f"A message's {key!r} can't be sent. Its keys may be {', '.join(_MESSAGE_KEYS)}.")
        if value and not isinstance(value, str):
            raise RequestError(f"A message's {key!r} must be text.")
    reasoning, name = entry.get("reasoning_content") or "", entry.get("name") or ""
    return Message(_ROLES[entry["role"]], [entry["content"]], reasoning, name=name)


class Model:
    """A loaded model, from `open_model`. It may be used from several threads."""

    def __init__(self, model: ChatModel, cache_scope: CacheScope) -> None:
        self._model, self._cache_scope = model, cache_scope
        self._close = weakref.finalize(self, model.close)

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def max_context(self) -> int:
        return self._model.engine.info.plan.context

    def _request(self, prompt: Prompt, options: _Options) -> Request:
        for name in options.keys() - _Options.__annotations__.keys():
            raise TypeError(f"unexpected option {name!r}; the options are {', '.join(_Options.__annotations__)}")
        given: dict[str, Any] = dict(options)
        stop, cap = given.pop("stop", None) or (), given.pop("max_tokens", None)
        effort, budget = given.pop("effort", None), given.pop("thinking_budget", None) or None
        stops, sampling = [stop] if isinstance(stop, str) else list(stop), Sampling(**given)
        items: Sequence[Any] = self._model.engine.tokenize([prompt]) if isinstance(prompt, str) else prompt
        if all(isinstance(item, int) for item in items):
            return Request(prompt=list(items), max_tokens=cap, stops=stops, sampling=sampling)
        messages = [_message(entry) for entry in items]
        turn = Turn(
            messages=messages, max_tokens=cap, stops=stops, sampling=sampling, effort=effort, thinking_budget=budget
        )
        return self._model.prepare(turn)

    def _start(self, request: Request) -> Stream:
        return Stream(EventStream(self._model.engine, replace(request, cache_scope=self._cache_scope)), self)

    def stream(self, prompt: Prompt, **options: Unpack[_Options]) -> Stream:
        """Starts a reply. Streams that are open together are generated in one batch."""
        return self._start(self._request(prompt, options))

    def generate(self, prompt: Prompt, **options: Unpack[_Options]) -> Reply:
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Sequence[Prompt], **options: Unpack[_Options]) -> list[Reply]:
        """One reply for each prompt, in their order."""
        if isinstance(prompts, str):
            raise TypeError("generate_many takes a list of prompts; for one, use generate")
        requests = [replace(self._request(prompt, options), streamed=False) for prompt in prompts]
        with ExitStack() as open_streams:
            streams = [open_streams.enter_context(self._start(request)) for request in requests]
            return [stream.result() for stream in streams]

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_model(model: str | os.PathLike[str] | None = None, **settings: Any) -> Model:
    """Loads what `strata chat MODEL` would. Settings are the engine flags, spelled as in `max_context=4096`.

    Prompts are cached on disk only if this call sets `disk_cache_gib`: there is no chat to delete them with.
    """
    reporter = _LoggingReporter()
    spec = find_model(None if model is None else os.fspath(model), resolve(EngineOptions, settings), reporter)
    return Model(ChatModel(spec, reporter), CacheScope(on_disk=settings.get("disk_cache_gib") is not None))
