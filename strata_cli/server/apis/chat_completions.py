"""POST /v1/chat/completions"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from strata_cli.base.json_values import Json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply, WrittenCall
from strata_cli.engine.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Progress,
    Reasoning,
    Score,
    Started,
    Text,
)
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.chat_input import Body
from strata_cli.server.apis.choices import FINISH_REASONS, ChoicesWriter
from strata_cli.server.apis.fields import copies
from strata_cli.server.apis.replies import answer_logprobs, new_id, timings
from strata_cli.server.apis.tools import custom_input
from strata_cli.server.exchange import Writer

__all__ = ["Body", "prepare"]


def _logprobs(scores: Iterable[Score]) -> Json:
    return {"content": answer_logprobs(scores)}


class _Writer(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: Body) -> None:
        super().__init__(model, body)
        self._body = body
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._calls: defaultdict[int, list[WrittenCall]] = defaultdict(list)  # by choice
        if body.functions:
            self.reasons = FINISH_REASONS | {FinishReason.TOOL_CALLS: "function_call"}

    def _call(self, call: WrittenCall) -> Json:
        if call.name in self._custom_tools:
            text = custom_input(call.arguments) if call.whole else ""
            return {"id": new_id("call_"), "type": "custom", "custom": {"name": call.name, "input": text}}
        return {"id": new_id("call_"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _call_piece(self, calls: list[WrittenCall], event: CallStart | CallArguments | CallEnd) -> Json | None:
        """A custom tool's text is sent in one piece, once it can be unwrapped."""
        if isinstance(event, CallStart):
            calls.append(WrittenCall(event.name))
            return self._call(calls[-1])
        if calls[-1].name not in self._custom_tools:
            return {"function": {"arguments": event.text}} if isinstance(event, CallArguments) else None
        if isinstance(event, CallEnd):
            return {"custom": {"input": custom_input(calls[-1].arguments)}}
        calls[-1].arguments += event.text
        return None

    def _in_message(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._body.functions else {"tool_calls": calls}

    def _delta(
        self, index: int, delta: Json, reason: str | None = None, scores: Json | None = None, **extra: Json
    ) -> str:
        return self.chunk([{"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}], **extra)

    def opening(self) -> Iterable[str]:
        return [self._delta(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)]

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        scores: list[Score] = []
        for event in events:
            match event:
                case Score(in_answer=True):
                    scores.append(event)
                case Text(text):
                    yield self._delta(index, {"content": text}, scores=_logprobs(scores) if scores else None)
                    scores = []
                case Reasoning(text):
                    yield self._delta(index, {"reasoning_content": text})
                case CallStart() | CallArguments() | CallEnd() if piece := self._call_piece(self._calls[index], event):
                    yield self._delta(index, self._in_message([{"index": len(self._calls[index]) - 1, **piece}]))
                case Started(total, done) | Progress(done, total) if self._body.return_progress:
                    yield self._delta(index, {}, prompt_progress={"processed": done, "total": total})
        if scores:  # of tokens whose text is held back, or is part of a stop
            yield self._delta(index, {}, scores=_logprobs(scores))
        if events and isinstance(finish := events[-1], Finish):
            yield self._delta(index, {}, self.reasons[finish.reason], timings=timings([finish]))

    def choice(self, index: int, reply: CollectedReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message |= self._in_message([self._call(call) for call in reply.calls])
        return {"message": message, "logprobs": _logprobs(reply.scores) if self._body.logprobs else None}


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    return copies(model.prepare(body.turn()), body.n), _Writer(body.model or model.name, body)
