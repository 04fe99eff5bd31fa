"""What Chat Completions and Completions share: a list of choices, and one way to stream it."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated

from pydantic import AliasChoices, Field

from strata_cli.base.json_values import Json
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.types.events import FinishReason
from strata_cli.server.apis.field_types import Lenient
from strata_cli.server.apis.fields import MAX_CHOICES
from strata_cli.server.apis.replies import new_id, timings
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame

FINISH_REASONS = {
    FinishReason.STOP_STRING: "stop",
    FinishReason.TOOL_CALLS: "tool_calls",
    FinishReason.END_OF_TURN: "stop",
    FinishReason.MAX_TOKENS: "length",
    FinishReason.REPETITION: "length",
    FinishReason.BROKEN_CALL: "length",
    FinishReason.CONTEXT_FULL: "length",
}
_DONE = "data: [DONE]\n\n"


class StreamOptions(Lenient):
    include_usage: bool = False


class ChoiceFields(Lenient):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))] = 1
    stream_options: StreamOptions = StreamOptions()


class ChoicesWriter(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str
    reasons = FINISH_REASONS

    def __init__(self, model: str, body: ChoiceFields) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._per_prompt, self._sends_usage = body.n, body.stream_options.include_usage

    @abstractmethod
    def choice(self, index: int, reply: CollectedReply) -> Json: ...

    def chunk(self, choices: list[Json], **extra: Json) -> str:
        return frame({**self._head, "object": self.chunk_object, "choices": choices, **extra})

    def _accounts(self, replies: list[CollectedReply]) -> dict[str, Json]:
        finishes = [reply.finish for reply in replies if reply.finish]
        prompts = finishes[:: self._per_prompt]  # a prompt counts once, however many choices it has
        read, written = sum(f.prompt_tokens for f in prompts), sum(f.output_tokens for f in finishes)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(finish.cached_tokens for finish in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(finish.reasoning_tokens for finish in finishes)},
        }
        return {"usage": usage, "timings": timings(finishes)}

    def closing(self, replies: list[CollectedReply]) -> Iterable[str]:
        return [self.chunk([], **self._accounts(replies)), _DONE] if self._sends_usage else [_DONE]

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.for_openai()), _DONE]

    def whole(self, replies: list[CollectedReply]) -> Json:
        choices = [
            {"index": index, **self.choice(index, reply), "finish_reason": self.reasons[reply.finish.reason]}
            for index, reply in enumerate(replies)
            if reply.finish
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._accounts(replies)}
