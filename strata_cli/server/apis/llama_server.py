"""POST /completion and /infill, llama-server's own API"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field, StrictInt

from strata_cli.base.json_values import Json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.infill import InfillPrompt
from strata_cli.engine.output.line_limits import LineLimits
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.choices import ChoiceFields
from strata_cli.server.apis.field_types import Count, Items, Lenient
from strata_cli.server.apis.fields import Generation, copies
from strata_cli.server.apis.raw_prompts import prompt_tokens, raw_request
from strata_cli.server.apis.replies import answer_logprobs, timings
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame

MAX_EXTRA_FILES = 1024

_STOP_TYPES = {FinishReason.STOP_STRING: "word", FinishReason.END_OF_TURN: "eos"}  # any other cause is a limit


class _Fields(Generation, ChoiceFields):
    n_probs: Count = 0
    logprobs: Count = 0
    return_tokens: bool = False
    response_fields: Items[str] = Field(default_factory=list)
    n_indent: Count = 0
    t_max_predict_ms: float = -1
    t_max_prompt_ms: float = -1  # editors send it, and llama-server doesn't act on it either

    @property
    def alternatives(self) -> int:
        return self.n_probs or self.logprobs

    def request(self, prompt: list[int]) -> Request:
        request = raw_request(self, prompt, self.alternatives if self.alternatives or self.return_tokens else None)
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        if self.n_indent or seconds:
            return replace(request, parser=partial(LineLimits, self.n_indent, seconds))
        return request


class CompletionBody(_Fields):
    prompt: str | Items[StrictInt]


class _OtherFile(Lenient):
    filename: str = "file"
    text: str


class InfillBody(_Fields):
    input_prefix: str
    input_suffix: str
    prompt: str = ""  # the start of the cursor's line
    input_extra: Items[_OtherFile] = Field(default_factory=list, max_length=MAX_EXTRA_FILES)


def _chosen_fields(reply: Json, paths: list[str]) -> Json:
    """A path such as timings/prompt_n names a field inside another. One that names nothing is left out."""
    chosen = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen


class _Writer(Writer):
    def __init__(self, model: str, body: _Fields, *, is_truncated: bool = False) -> None:
        self._model, self._body, self._is_truncated = body.model or model, body, is_truncated

    def _part(self, index: int, reply: CollectedReply) -> Json:
        tokens = [score.token for score in reply.scores if score.in_answer]
        part = {
            "index": index,
            "content": reply.text,
            "tokens": tokens if self._body.return_tokens else [],
            "stop": False,
        }
        if self._body.alternatives and tokens:
            part["completion_probabilities"] = answer_logprobs(reply.scores, with_ids=True)
        return part

    def _last_part(self, index: int, reply: CollectedReply, finish: Finish) -> Json:
        part = self._part(index, reply) | {
            "stop": True,
            "model": self._model,
            "stop_type": _STOP_TYPES.get(finish.reason, "limit"),
            "stopping_word": finish.detail if finish.reason is FinishReason.STOP_STRING else "",
            "truncated": self._is_truncated or finish.reason is FinishReason.CONTEXT_FULL,
            "tokens_predicted": finish.output_tokens,
            "tokens_evaluated": finish.prompt_tokens,
            "tokens_cached": finish.cached_tokens,
            "timings": timings([finish]),
        }
        return _chosen_fields(part, self._body.response_fields) if self._body.response_fields else part

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        new = CollectedReply().add(events)
        if new.text or any(score.in_answer for score in new.scores):
            yield frame(self._part(index, new))
        if new.finish:
            yield frame(self._last_part(index, CollectedReply(), new.finish))

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.for_openai())]

    def whole(self, replies: list[CollectedReply]) -> Json | list[Json]:
        parts = [self._last_part(index, reply, reply.finish) for index, reply in enumerate(replies) if reply.finish]
        return parts if len(parts) > 1 else parts[0]


def prepare_completion(model: ChatModel, body: CompletionBody) -> tuple[list[Request], Writer]:
    request = body.request(prompt_tokens(model, body.prompt))
    model.engine.check(request)
    return copies(request, body.n), _Writer(model.name, body)


def prepare_infill(model: ChatModel, body: InfillBody) -> tuple[list[Request], Writer]:
    prompt = InfillPrompt(model, body.input_prefix + body.prompt, body.input_suffix)
    context = model.engine.info.plan.context
    # The room for the reply doesn't follow its cap, or a request that only warms the cache would get another prompt.
    others = prompt.newest_that_fit([(file.filename, file.text) for file in body.input_extra], context - context // 8)
    request = body.request(prompt.tokens(others))
    model.engine.check(request)
    return copies(request, body.n), _Writer(model.name, body, is_truncated=len(others) < len(body.input_extra))
