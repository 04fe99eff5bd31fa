"""Ollama's API over a scripted model, through its own SDK."""

import json

import ollama
import pytest

from tests.support.asking import HELLO, HUE, call
from tests.support.program import eventually
from tests.support.scripted import ScriptedModel, scripted_server
from tests.support.tiny import THINKING_CHATML

SCRIPT = "Hm.</think>One moment." + call("weather", city="Oslo") + call("weather", city="Bergen")


def weather(city: str) -> str:
    """Tells the weather."""
    return f"Rain in {city}"


@pytest.fixture
def model():
    return ScriptedModel(SCRIPT, "Hm.</think>It rains.", template=THINKING_CHATML)


@pytest.fixture
def http(model):
    with scripted_server(model) as client:
        yield client


@pytest.fixture
def sdk(http):
    return ollama.Client(str(http.base_url), trust_env=False)


@pytest.mark.parametrize("stream", [False, True])
def test_it_thinks_calls_a_tool_and_answers_from_the_result(sdk, model, stream):
    def chat(messages):
        reply = sdk.chat("scripted", messages, tools=[weather], stream=stream)
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True] and parts[-1].done_reason == "stop"
        content, thinking = ("".join(part.message.get(key) or "" for part in parts) for key in ("content", "thinking"))
        calls = [each for part in parts for each in part.message.tool_calls or ()]
        return ollama.Message(role="assistant", content=content, thinking=thinking, tool_calls=calls)

    first = chat(HELLO)
    assert (first.thinking, first.content) == ("Hm.", "One moment.")
    results = [{"role": "tool", "content": weather(**each.function.arguments)} for each in first.tool_calls]
    assert chat([*HELLO, first, *results]).content == "It rains."
    assert 0 < model.engine.prompts[-1].index("Rain in Oslo") < model.engine.prompts[-1].index("Rain in Bergen")


def test_results_that_name_their_tools_may_come_in_any_order(sdk, model):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": name, "content": f"from {name}"} for name in "ba"]
    sdk.chat("scripted", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert 0 < model.engine.prompts[-1].index("from a") < model.engine.prompts[-1].index("from b")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_never_sent(sdk, stream):
    reply = sdk.chat("scripted", HELLO, tools=[weather], stream=stream, options={"num_predict": SCRIPT.index("Bergen")})
    parts = list(reply) if stream else [reply]
    assert [each.function.arguments for part in parts for each in part.message.tool_calls or ()] == [{"city": "Oslo"}]
    assert parts[-1].done_reason == "length" and 0 < parts[-1].load_duration <= parts[-1].total_duration


def test_options_reach_the_engine(sdk, model):
    options = {"temperature": 0.3, "seed": 7, "stop": ["x"], "num_predict": -2, "num_ctx": 8, "repeat_penalty": 1.2}
    sdk.generate("scripted", "Hello", system="Be brief.", options=options, format=HUE, think=False)
    request = model.engine.requests[-1]
    assert (request.sampling.temperature, request.sampling.seed, request.sampling.repeat_penalty) == (0.3, 7, 1.2)
    assert (request.stops, request.max_tokens) == (["x"], None) and "teal" in request.grammar
    assert "Be brief." in model.engine.prompts[-1] and "</think>" in model.engine.prompts[-1]
    sdk.generate("scripted", "Hello", raw=True)
    assert model.engine.prompts[-1] == "Hello"


def test_an_empty_request_loads_or_unloads(sdk, http):
    assert sdk.generate("scripted", keep_alive="0s").done_reason == "unload"
    eventually(lambda: http.get("/health").json()["engine"] == "unloaded")
    assert sdk.chat("scripted").done_reason == "load"
    assert http.get("/health").json()["engine"] == "running"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/chat", {"model": "llama3", "messages": HELLO}, 404, "llama3"),
        ("/api/chat", {"messages": HELLO, "options": {"tfs_z": 0.5}}, 400, "tfs_z"),
        ("/api/chat", {"messages": HELLO, "options": 7}, 400, "options"),
        ("/api/chat", {"messages": [{"role": "user", "content": "a" * 100_000}]}, 400, "--max-context"),
        ("/api/generate", {"prompt": "a", "context": [1]}, 400, "context"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
        ("/api/create", {}, 404, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_a_string_with_its_status(http, path, body, status, words):
    response = http.post(path, content=json.dumps(body))
    assert response.status_code == status and words in response.json()["error"]
