"""What clients send: Hypothesis strategies for it, and a way to answer it with no server."""

import base64
import io
import json
import queue
from copy import deepcopy

from hypothesis import strategies as st
from PIL import Image

from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.server.apis import chat_completions, completions, messages, responses
from strata_cli.server.apis.shapes import SHAPE_FIELDS
from strata_cli.server.guards import parse_body

APIS = {"chat": chat_completions, "completions": completions, "messages": messages, "responses": responses}


def answer(model, api, data):
    """The whole reply, and the events that streaming would have sent."""
    body, delivered = parse_body(data, APIS[api].Body), queue.Queue()
    (requests, writer), (_, streaming) = (APIS[api].prepare(model, body) for _ in range(2))
    replies, frames = [CollectedReply() for _ in requests], list(streaming.opening())
    model.engine.submit(requests, lambda *batch: delivered.put(batch))
    while not all(reply.finish for reply in replies):
        index, events = delivered.get(timeout=60)
        replies[index].add(events)
        frames += streaming.frames(index, events)
    lines = "".join([*frames, *streaming.closing(replies)]).split("\n")
    return writer.whole(replies), [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


def png(colour, size=(64, 64), mode="RGB"):
    Image.new(mode, size, colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def picture_part(api, data):
    url = data and f"data:image/png;base64,{data}"
    return {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        "responses": {"type": "input_image", "image_url": url},
    }[api]


WORDS = ["", "a", "b", "string", "object", "integer", "array", "null", "(?!a)", "^a+$", "uuid", "\ud83d", "é"]
NUMBERS = [0, 1, -1, 2, 0.5, 997, 9973, 2**31, 2**63, 10**30, 1e308]
SCALARS = st.sampled_from([None, True, False, *WORDS, *NUMBERS])
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)


def _schemas(inner):
    named, several = st.dictionaries(st.sampled_from("ab"), inner), st.lists(inner, max_size=3)
    keywords = {
        **dict.fromkeys(("properties", "$defs", "patternProperties"), named),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        **dict.fromkeys(("type", "pattern", "format", "$id", "$schema"), st.sampled_from(WORDS)),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maximum", "multipleOf"), st.sampled_from(NUMBERS)),
        **dict.fromkeys(("enum", "required"), st.lists(SCALARS, max_size=3)),
        **dict.fromkeys(("const", "default"), JUNK),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#a", "a"]),
    }
    entries = st.one_of(*(st.tuples(st.just(keyword), values) for keyword, values in keywords.items()))
    return st.lists(entries | st.tuples(st.sampled_from(list(keywords)), JUNK), max_size=4).map(dict)


SCHEMAS = st.recursive(st.sampled_from([{}, {"type": "string"}, {"$ref": "#"}]), _schemas, max_leaves=12)

_PICTURE = base64.b64encode(png("red", (2, 2))).decode()
_SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}}}
_FUNCTION = {"name": "a", "description": "d", "parameters": _SCHEMA, "strict": False}
_TEXT = {"type": "text", "text": "t"}
_ARGUMENTS = '{"b": "\\ud83d"}'
_SAMPLES = {
    "completions": {"prompt": ["a", "b"], "n": 2, "logprobs": 1, "stop": ["z"], "logit_bias": {"1": 2}},
    "chat": {
        "messages": [
            {"role": "system", "content": "s"},
            {"role": "user", "content": [_TEXT, picture_part("chat", _PICTURE), {"type": "file", "file": {}}]},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "a", "arguments": _ARGUMENTS}}]},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}, {"type": "custom", "custom": {"name": "b"}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": _FUNCTION}]}},
    },
    "messages": {
        "system": [_TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [_TEXT]}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "b", "input": {"b": 1}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "a"}]}],
            },
            {"role": "user", "content": [picture_part("messages", _PICTURE)]},
        ],
        "tools": [{"name": "a", "input_schema": _SCHEMA, "defer_loading": True}, {"name": "b", "input_schema": {}}],
        "tool_choice": {"type": "auto", "name": "a"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
    },
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "t"}, picture_part("responses", _PICTURE)]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "a", "arguments": _ARGUMENTS},
            {"type": "tool_search_output", "call_id": "c", "output": "r", "tools": [{"type": "custom", "name": "b"}]},
        ],
        "tools": [{"type": "function", **_FUNCTION}, {"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}],
        "tool_choice": "required",
    },
}
_TERMS = [
    *("user", "assistant", "system", "tool", "none", "required", "any", "custom", "function", "namespace", "image"),
    *("tool_search", "tool_result", "tool_removal", "search_result", "json_schema", "function_call_output"),
    *('root ::= "a"+', "start: /a/", "{", "[1e999]", "<|im_end|>", "data:text/plain;base64,/w==", "\x00"),
]
_VALUES = JUNK | st.sampled_from(_TERMS) | SCHEMAS


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def _bodies(draw):
    """A body that uses much of its API, with a few values replaced, moved, dropped or added, and perhaps cut."""
    api = draw(st.sampled_from(list(APIS)))
    body = json.loads(json.dumps(_SAMPLES[api]))
    for change in draw(st.lists(st.sampled_from(["replace", "replace", "copy", "drop", "add"]), max_size=3)):
        places = list(_places(body))
        (holder, key), (other, other_key) = (places[draw(st.integers(0, len(places) - 1))] for _ in range(2))
        if change == "add":
            body[draw(st.sampled_from([*APIS[api].Body.model_fields, *SHAPE_FIELDS]))] = deepcopy(draw(_VALUES))
        elif change == "drop":
            del holder[key]
        else:
            holder[key] = deepcopy(draw(_VALUES)) if change == "replace" else deepcopy(other[other_key])
    data = json.dumps(body).encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    return api, data[: draw(st.integers(0, len(data)))] if draw(st.integers(0, 19)) == 7 else data


BODIES = _bodies()
