"""Shapes, tools and pictures through the Python API."""

import base64
import io
import re
from typing import Literal

import pytest
from PIL import Image
from pydantic import BaseModel, field_validator

import strata_cli
from strata_cli import FinishReason, Model, StrataError
from strata_cli.engine.types.request import CacheScope
from tests.support.scripted import ScriptedModel

QUESTION = [{"role": "user", "content": "Hi"}]


class Verdict(BaseModel):
    label: Literal["good", "bad"]
    sure: bool


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": Weather, "strict": True}}]


@pytest.fixture(scope="module")
def model(tiny):
    """Left to itself, it writes the alphabet."""
    with strata_cli.open_model(tiny, max_context=2048, temperature=0) as opened:
        yield opened


@pytest.mark.parametrize("prompt", ["abc", QUESTION], ids=["text", "chat"])
def test_an_answer_has_the_shape_that_was_asked_for(model, prompt):
    assert isinstance(model.generate(prompt, schema=Verdict, max_tokens=400).parsed, Verdict)
    assert model.generate(prompt, schema={"const": {"a": [1]}}, max_tokens=400).parsed == {"a": [1]}
    assert model.generate(prompt, choices=["yes", "no"]).text in ("yes", "no")
    assert model.generate(prompt, grammar='root ::= "1" "2"').text == "12"
    assert re.fullmatch("[0-9]{3}", "".join(model.stream(prompt, regex="[0-9]{3}")))


def test_an_answer_that_is_cut_or_fails_a_validator_is_never_parsed(model):
    class Fussy(Verdict):
        @field_validator("label")
        @classmethod
        def _refuse(cls, _):
            raise ValueError("no label will do")

    with pytest.raises(StrataError, match="ended as max_tokens"):
        _ = model.generate(QUESTION, schema={"type": "integer", "minimum": 10}, max_tokens=1).parsed
    with pytest.raises(StrataError, match="no label will do"):
        _ = model.generate(QUESTION, schema=Fussy, max_tokens=400).parsed


def test_a_forced_call_fits_its_tool(model):
    reply = model.generate(QUESTION, tools=TOOLS, tool_choice={"function": {"name": "weather"}}, max_tokens=300)
    (call,) = reply.calls
    assert (reply.finish.reason, call.name) == (FinishReason.TOOL_CALLS, "weather") and Weather(**call.arguments)


def test_a_call_and_its_result_go_back_to_the_model():
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    scripted = ScriptedModel(written, "Cold.", written[:-20])
    model = Model(scripted, CacheScope())
    reply = model.generate(QUESTION, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": reply.calls[0].id, "content": "-3 degrees"}
    assert model.generate([*QUESTION, reply.message, result], tools=TOOLS).text == "Cold."
    assert re.search(r'"city": "Oslo"(.|\n)*-3 degrees', scripted.engine.prompts[-1])
    broken = model.generate(QUESTION, tools=TOOLS)
    assert (broken.calls, broken.finish.reason) == ((), FinishReason.BROKEN_CALL)


def test_a_picture_is_a_path_or_bytes_or_a_data_url(tmp_path):
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "PNG")
    (path := tmp_path / "a.png").write_bytes(data := buffer.getvalue())
    parts = [{"type": "image", "image": image} for image in (path, str(path), data)]
    parts.append(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}
    )
    scripted = ScriptedModel("Black.")
    Model(scripted, CacheScope()).generate([{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}])
    assert [picture.data for picture in scripted.engine.requests[0].pictures] == [data] * 4


def _endless():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (QUESTION, {"schema": Verdict, "regex": "a"}, "Pass one of them"),
        (QUESTION, {"schema": Verdict(label="good", sure=True)}, "the class of a pydantic model"),
        (QUESTION, {"schema": _endless()}, "must be JSON"),
        (QUESTION, {"grammar": "root ::= ("}, "can't be enforced"),
        (QUESTION, {"choices": "yes"}, "at choices"),
        (QUESTION, {"tools": [{"name": "weather"}]}, r"at tools\.0\.function"),
        (QUESTION, {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ("abc", {"max_tokens": "many"}, "at max_tokens"),
        ("abc", {"stop": [1]}, "at stop"),
        ("abc", {"tools": TOOLS}, "Tools need a chat"),
        ([{"role": "user", "text": "Hi"}], {}, "at text: it is not a key"),
        ([{"role": "user"}], {}, "needs content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}], {}, "fetches no URLs"),
        ([{"role": "user", "content": [{"type": "image", "image": b"x"}]}], {}, "can't see pictures"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, prompt, options, cause):
    with pytest.raises(StrataError, match=cause):
        model.generate(prompt, **options)
