"""llama-server's dialect."""

import json

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.engine.output.line_limits import LineLimits
from strata_cli.engine.types.messages import Seam
from strata_cli.planning.spec import InfillTokens
from tests.support.asking import HELLO
from tests.support.program import eventually, serving
from tests.support.scripted import ScriptedLoader, ScriptedModel, hosting, scripted_server

CODE = "a + b\n    return c\ndef next():"
PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = "①②③④⑤"


@pytest.fixture
def model():
    """Its marks for a gap are single characters, as every token of a scripted model is."""
    model = ScriptedModel(CODE)
    model.engine.info.infill = InfillTokens(*map(ord, PREFIX + SUFFIX + MIDDLE + REPOSITORY + FILE))
    tokenize = model.engine.tokenize
    model.engine.tokenize = lambda parts, **_: tokenize([chr(p[0]) if isinstance(p, list) else p for p in parts])
    return model


@pytest.fixture
def http(model):
    with scripted_server(model) as client:
        yield client


def complete(http, path, stream=False, **body):
    """The text, and the last part."""
    response = http.post(path, json={"stream": stream, **body})
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    parts = [json.loads(line[5:]) for line in lines if line.startswith("data:")] if stream else [response.json()]
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
    return "".join(part["content"] for part in parts), parts[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "ending"),
    [
        ({}, CODE, ("eos", "")),
        ({"stop": ["+ b"]}, "a ", ("word", "+ b")),
        ({"n_predict": 3}, "a +", ("limit", "")),
        ({"n_indent": 4}, "a + b\n    return c\n", ("limit", "")),
        ({"t_max_predict_ms": 1e-6}, "a + b\n", ("limit", "")),
    ],
)
def test_a_completion_says_how_it_ended(http, stream, fields, text, ending):
    written, last = complete(http, "/completion", stream, prompt="c = ", **fields)
    assert (written, (last["stop_type"], last["stopping_word"])) == (text, ending)


@pytest.mark.parametrize("path", ["/completion", "/infill"])
def test_several_completions_come_as_a_list(http, model, path):
    body = {"prompt": "c = ", "input_prefix": "", "input_suffix": "", "n_cmpl": 2, "seed": 7}
    assert [(each["index"], each["content"]) for each in http.post(path, json=body).json()] == [(0, CODE), (1, CODE)]
    assert [request.sampling.seed for request in model.engine.requests] == [7, 8]


def test_the_indent_limit_does_not_depend_on_where_tokens_end():
    for size in range(1, len(CODE)):
        parser = LineLimits(4, None)
        pieces = (CODE[start : start + size] for start in range(0, len(CODE), size))
        assert "".join(event.text for piece in pieces for event in parser.feed(piece)) == CODE.removesuffix(
            "def next():"
        )


def test_a_gap_is_laid_out_with_the_newest_files_that_fit(http, model):
    gap, files = (
        {"input_prefix": "A", "prompt": "B", "input_suffix": "C"},
        [{"filename": n, "text": n * 90} for n in "xy"],
    )
    assert not complete(http, "/infill", **gap)[1]["truncated"]
    http.post("/v1/completions", json={"prompt": "AB", "suffix": "C"})
    assert model.engine.prompts[-2:] == [f"{PREFIX}AB{SUFFIX}C{MIDDLE}"] * 2
    model.engine.info.plan.context = 200
    assert complete(http, "/infill", **gap, input_extra=files)[1]["truncated"]
    files_shown = f"{REPOSITORY}project\n{FILE}y\n{'y' * 90}{FILE}current\n"
    assert "".join(map(chr, model.engine.requests[-1].prompt)) == f"{files_shown}{PREFIX}AB{SUFFIX}C{MIDDLE}"


def test_text_around_a_gap_stays_text(model):
    assert Seam.SEAM in model.prompter.as_text("a <tool_response>")


def test_response_fields_choose_from_the_reply(http):
    fields = ["content", "timings/predicted_n", "no/such"]
    reply = http.post("/completion", json={"prompt": "a", "n_predict": 1, "response_fields": fields}).json()
    assert reply == {"content": "a", "timings/predicted_n": 1}


def test_routes_answer_without_v1_and_in_their_own_shapes(http):
    assert http.post("/chat/completions", json={"messages": HELLO}).json()["choices"][0]["message"]["content"] == CODE
    usage = http.post("/responses", json={"input": "Hello"}).json()["usage"]
    assert usage["input_tokens_details"]["cache_write_tokens"] == usage["input_tokens"] > 0
    assert http.post("/messages", json={}).json()["type"] == "error"
    assert http.get("/props").json()["chat_template_caps"]["supports_tools"] is True


def test_a_container_may_call_by_its_name_for_this_machine_and_a_page_may_not(http):
    name = {"Host": "host.docker.internal:8080"}
    assert http.get("/v1/models", headers=name).status_code == 200
    assert http.get("/v1/models", headers=name | {"Referer": "http://host.docker.internal:8080/"}).status_code == 403


def test_models_are_loaded_and_unloaded_and_a_failure_is_listed():
    def statuses():
        return {entry["id"]: entry["status"] for entry in http.get("/models").json()["data"]}

    loader = ScriptedLoader(*(ScriptedModel("Hi", name=name) for name in "abc"))
    loader.broken["c"] = StrataError("It is damaged.")
    with hosting(loader) as (_, http):
        assert statuses() == {"a": {"value": "loaded"}, "b": {"value": "unloaded"}, "c": {"value": "unloaded"}}
        assert http.post("/models/load", json={"model": "b"}).json() == {"success": True}
        http.post("/models/unload", json={"model": "a"})
        assert statuses()["b"] == {"value": "loaded"}
        http.post("/models/unload", json={"model": "b"})
        eventually(lambda: statuses()["b"] == {"value": "unloaded"})
        assert "It is damaged" in http.post("/models/load", json={"model": "c"}).text
        assert statuses()["c"] == {"value": "unloaded", "failed": True}
        assert http.post("/models/load", json={"model": "d"}).status_code == 404


def test_tokens_and_their_odds_on_a_real_model(home, tiny):
    with serving(tiny, "--max-context", 256) as server:
        pieces = server.ok("/tokenize", content="é<|im_end|>", with_pieces=True)["tokens"]
        assert [each["piece"] for each in pieces] == [[0xC3], [0xA9], "<|im_end|>"]
        assert len(server.ok("/tokenize", content="<|im_end|>", parse_special=False)["tokens"]) == 10
        reply = server.ok("/completion", prompt="a", n_predict=2, n_probs=3, return_tokens=True)
        assert server.ok("/detokenize", tokens=reply["tokens"])["content"] == reply["content"] == "bc"
        first = reply["completion_probabilities"][0]
        assert first["id"] == first["top_logprobs"][0]["id"] == reply["tokens"][0] and len(first["top_logprobs"]) == 3
