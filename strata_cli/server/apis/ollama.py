"""POST /api/chat and /api/generate, Ollama's API"""

import json
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from strata_cli.base.json_values import Json, parse_json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply, WrittenCall
from strata_cli.engine.types.events import Event, Finish, Reasoning, Score, Text
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.choices import FINISH_REASONS
from strata_cli.server.apis.ollama_input import ChatBody, GenerateBody
from strata_cli.server.apis.raw_prompts import prompt_tokens, raw_request
from strata_cli.server.apis.replies import answer_logprobs, new_id, timings
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer

Body = ChatBody | GenerateBody


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


def _line(data: Json) -> str:
    return json.dumps(data, separators=(",", ":")) + "\n"


def _call(index: int, call: WrittenCall) -> Json:
    function = {"index": index, "name": call.name, "arguments": parse_json(call.arguments)}
    return {"id": new_id("call_"), "function": function}


class OllamaWriter(Writer):
    """A call is sent only once it is whole, since its arguments are an object."""

    stream_type = "application/x-ndjson"

    def __init__(self, model: str, body: Body) -> None:
        self._model, self._body = body.model or model, body
        self._load_seconds = body.seconds_since_read  # a writer is made as soon as the model is there
        self._so_far = CollectedReply()
        self._calls_sent = 0

    def _part(self, new: CollectedReply, calls: list[Json]) -> Json:
        part: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        thinking = {"thinking": new.reasoning} if new.reasoning else {}
        if logprobs := answer_logprobs(new.scores):
            part["logprobs"] = logprobs
        if isinstance(self._body, GenerateBody):
            return {**part, "response": new.text, **thinking}
        message = {"role": "assistant", "content": new.text, **thinking}
        return {**part, "message": message | {"tool_calls": calls} if calls else message}

    def _ending(self, finish: Finish) -> Json:
        return {
            "done": True,
            "done_reason": "length" if FINISH_REASONS[finish.reason] == "length" else "stop",
            "total_duration": nanoseconds(self._body.seconds_since_read),
            "load_duration": nanoseconds(self._load_seconds),
            "prompt_eval_count": finish.prompt_tokens,
            "prompt_eval_duration": nanoseconds(finish.prompt_seconds),
            "eval_count": finish.output_tokens,
            "eval_duration": nanoseconds(finish.output_seconds),
            "timings": timings([finish]),
        }

    def _new_calls(self, reply: CollectedReply) -> list[Json]:
        whole = [call for call in reply.calls if call.whole]
        first, self._calls_sent = self._calls_sent, len(whole)
        return [_call(index, call) for index, call in enumerate(whole[first:], first)]

    def without_reply(self, reason: str) -> Json:
        """For a request that only loads or unloads the model."""
        return self._part(CollectedReply(), []) | {"done": True, "done_reason": reason}

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)

    def heartbeat(self) -> Iterable[str]:
        """Clients parse every line, so it is a part with no text."""
        return [_line(self._part(CollectedReply(), []))]

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        calls = self._new_calls(self._so_far.add(events))
        new = CollectedReply().add(event for event in events if isinstance(event, Text | Reasoning | Score))
        if new.events or calls:
            yield _line(self._part(new, calls))
        if self._so_far.finish:
            yield _line(self._part(CollectedReply(), []) | self._ending(self._so_far.finish))

    def failure(self, error: ApiError) -> Iterable[str]:
        return [_line(error_body(error))]

    def whole(self, replies: list[CollectedReply]) -> Json:
        (reply,) = replies
        return self._part(reply, self._new_calls(reply)) | (self._ending(reply.finish) if reply.finish else {})


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    writer = OllamaWriter(model.name, body)
    if not (isinstance(body, GenerateBody) and body.is_bare):
        return [model.prepare(body.turn())], writer
    request = raw_request(body, prompt_tokens(model, body.prompt, body.suffix), body.alternatives)
    model.engine.check(request)
    return [request], writer
