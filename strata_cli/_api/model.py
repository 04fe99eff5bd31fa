"""A loaded model, and how to open one."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, Unpack

from strata_cli._api.messages import read_message
from strata_cli._api.options import Asked, Options
from strata_cli._api.replies import Reply, Stream
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import resolve
from strata_cli.chat.chat_model import ChatModel, find_model
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types.request import CacheScope, Request

# Text to complete, token ids to complete, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class _LoggingReporter(Reporter):
    def notice(self, text: str) -> None:
        logging.getLogger("strata_cli").warning("%s", text)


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

    def _request(self, prompt: Prompt, asked: Asked) -> Request:
        items: Sequence[Any] = self._model.engine.tokenize([prompt]) if isinstance(prompt, str) else prompt
        if all(isinstance(item, int) for item in items):
            return asked.completion(list(items))
        return self._model.prepare(asked.turn([read_message(entry) for entry in items]))

    def _start(self, request: Request, asked: Asked) -> Stream:
        events = EventStream(self._model.engine, replace(request, cache_scope=self._cache_scope))
        return Stream(events, self, asked.schema)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Starts a reply. Streams that are open together are generated in one batch."""
        asked = Asked(options)
        return self._start(self._request(prompt, asked), asked)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """One reply for each prompt, in their order."""
        if isinstance(prompts, str):
            raise TypeError("generate_many takes a list of prompts; for one, use generate")
        asked = Asked(options)
        requests = [replace(self._request(prompt, asked), streamed=False) for prompt in prompts]
        with ExitStack() as open_streams:
            streams = [open_streams.enter_context(self._start(request, asked)) for request in requests]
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
