"""POST /v1/responses, without stored state"""

import itertools
import time
from collections.abc import Iterable, Iterator

from strata_cli.base.json_values import Json, parse_json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.engine.types.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Score,
    Text,
)
from strata_cli.engine.types.request import Request
from strata_cli.server.apis.replies import answer_logprobs, new_id, timings
from strata_cli.server.apis.responses_input import Body
from strata_cli.server.apis.tools import custom_input
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Writer, frame

__all__ = ["Body", "ResponseWriter", "prepare"]

_INCOMPLETE = (FinishReason.MAX_TOKENS, FinishReason.REPETITION, FinishReason.CONTEXT_FULL, FinishReason.BROKEN_CALL)


class ResponseWriter(Writer):
    def __init__(self, model: str, body: Body) -> None:
        self._tools = body.own_tools()
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json | None = None  # the last of the output, while it is open
        self._pieces: list[str] = []
        self._scores: list[Score] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "tools": [],
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else "required",
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
        }

    def _event(self, kind: str, **fields: object) -> str:
        return frame({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, named=True)

    def _item_event(self, kind: str, **fields: object) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def opening(self) -> Iterable[str]:
        return [self._event("created", response=self._response), *self.heartbeat()]

    def heartbeat(self) -> Iterable[str]:
        return [self._event("in_progress", response=self._response)]  # a comment wouldn't reset Codex's timer

    def _part(self, text: str) -> Json:
        if self._output[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [],
            "logprobs": answer_logprobs(self._scores if text else ()),
        }

    def _open(self, kind: str, prefix: str, **fields: object) -> Iterator[str]:
        if self._item and self._item["type"] == kind and "content" in fields:
            return
        yield from self._close("incomplete" if self._item and "call_id" in self._item else "completed")
        self._item, self._pieces = {"type": kind, "id": new_id(prefix), "status": "in_progress", **fields}, []
        self._output.append(self._item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._item)
        if "content" in fields:
            yield self._item_event("content_part.added", content_index=0, part=self._part(""))

    def _open_call(self, name: str) -> Iterator[str]:
        tool = self._tools.get(name)
        fields: Json = {"call_id": new_id("call_"), "name": tool.name if tool else name}
        fields |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        if tool and tool.type == "custom":
            return self._open("custom_tool_call", "ctc_", input="", **fields)
        if tool and tool.type == "tool_search":
            return self._open("tool_search_call", "tsc_", call_id=fields["call_id"], execution="client", arguments={})
        return self._open("function_call", "fc_", arguments="", **fields)

    def _close(self, status: str) -> Iterator[str]:
        item, text = self._item, "".join(self._pieces)
        if not item:
            return
        self._item, item["status"] = None, status
        if "content" in item:
            item["content"] = [part := self._part(text)]
            yield self._item_event(
                f"{part['type']}.done", content_index=0, text=text, logprobs=part.get("logprobs", [])
            )
            yield self._item_event("content_part.done", content_index=0, part=part)
            if item["type"] == "message":
                self._scores = []
        elif status != "completed":  # Codex runs whatever call it is told is done
            item |= {"arguments": text} if item["type"] == "function_call" else {}
            return
        elif item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "tool_search_call":
            item["arguments"] = parse_json(text)
        else:
            item["input"] = custom_input(text)
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, finish: Finish) -> Iterator[str]:
        status = "incomplete" if finish.reason in _INCOMPLETE else "completed"
        yield from self._close("incomplete" if self._item and "call_id" in self._item else status)
        read = finish.prompt_tokens - finish.cached_tokens  # every token that is read goes into the prefix cache
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": read},
                "output_tokens": finish.output_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.output_tokens,
            },
            "timings": timings([finish]),
        }
        yield self._event(status, response=self._response)

    def frames(self, index: int, events: list[Event]) -> Iterator[str]:
        for event in events:
            match event:
                case Score():
                    self._scores.append(event)
                case Text(text):
                    yield from self._open("message", "msg_", role="assistant", content=[])
                    self._pieces.append(text)
                    yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=[])
                case Reasoning(text):
                    yield from self._open("reasoning", "rs_", summary=[], content=[])
                    self._pieces.append(text)
                    yield self._item_event("reasoning_text.delta", content_index=0, delta=text)
                case CallStart(name):
                    yield from self._open_call(name)
                case CallArguments(text):
                    self._pieces.append(text)
                    if self._output[-1]["type"] == "function_call":
                        yield self._item_event("function_call_arguments.delta", delta=text)
                case CallEnd():
                    yield from self._close("completed")
                case Finish():
                    yield from self._finish(event)

    def failure(self, error: ApiError) -> Iterable[str]:
        details = error.for_openai()["error"]
        self._response |= {"status": "failed", "error": {"code": details["code"], "message": details["message"]}}
        return [self._event("failed", response=self._response)]

    def whole(self, replies: list[CollectedReply]) -> Json:
        for _ in self.frames(0, replies[0].events):  # streaming is what builds the response
            pass
        return self._response


def prepare(model: ChatModel, body: Body) -> tuple[list[Request], Writer]:
    return [model.prepare(body.turn())], ResponseWriter(model.name, body)
