"""The APIs over a scripted model, for what a real one can't be made to write."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from strata_cli.server import exchange, guards
from tests.support.program import eventually
from tests.support.scripted import ScriptedModel, scripted_server
from tests.support.tiny import THINKING_CHATML

HELLO = [{"role": "user", "content": "Hello"}]
OBJECT = {"type": "object", "properties": {"city": {"type": "string"}}}
TWO_CALLS = "Hm.</think>One moment." + "".join(
    f'<tool_call>{{"name": "f", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in "AB"
)
CUT = TWO_CALLS.index('"B"')
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]},
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "f", "input_schema": OBJECT}]},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", "name": "f"}]},
    "/v1/completions": {"prompt": "Hello"},
}


def events_of(response):
    return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data: {")]


@pytest.fixture
def model():
    return ScriptedModel(TWO_CALLS, template=THINKING_CHATML)


@pytest.fixture
def http(model):
    with scripted_server(model, queue=1) as client:
        yield client


@pytest.fixture
def sdk(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)


def test_chat_gives_reasoning_text_and_parallel_calls(sdk):
    request = {"model": "any", **BODIES["/v1/chat/completions"]}
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, sdk.chat.completions.create(**request).choices):
        calls = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
            "Hm.",
            "One moment.",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments)["city"] for call in calls] == ["A", "B"] and calls[0].id != calls[
            1
        ].id
    single = sdk.chat.completions.create(**request, parallel_tool_calls=False)
    assert len(single.choices[0].message.tool_calls) == 1 and single.usage.completion_tokens == TWO_CALLS.index("}") + 1


def test_messages_gives_thinking_text_and_tool_use_blocks(http):
    client, request = (
        anthropic.Anthropic(base_url=str(http.base_url), api_key="none", http_client=http),
        {"model": "any", "max_tokens": 999, **BODIES["/v1/messages"]},
    )
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**request)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "One moment.",
            "tool_use",
        ) and thinking.signature
        assert [call.input for call in calls] == [{"city": "A"}, {"city": "B"}]
    cut = client.messages.create(**request | {"max_tokens": CUT})
    assert (cut.stop_reason, [block.input for block in cut.content[2:]]) == ("max_tokens", [{"city": "A"}])


def test_responses_gives_items_and_never_calls_a_cut_call_done(sdk, http):
    request = {"model": "any", **BODIES["/v1/responses"]}
    with sdk.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, sdk.responses.create(**request)):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text, response.status) == (
            "Hm.",
            "One moment.",
            "completed",
        )
    events = events_of(http.post("/v1/responses", json={**request, "max_output_tokens": CUT, "stream": True}))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["arguments"] for item in done if "call_id" in item] == ['{"city": "A"}']
    assert (
        events[-1]["type"] == "response.incomplete" and events[-1]["response"]["output"][-1]["status"] == "incomplete"
    )


def test_responses_takes_codexs_tools_and_history(model, http):
    model.engine.script = [
        '</think><tool_call>{"name": "patch", "arguments": {"input": "*** Begin\\n"}}</tool_call>'
        '<tool_call>{"name": "mcp__docs__find"}'
    ]
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: PATCH"}},
        {"type": "namespace", "name": "mcp__docs__", "tools": [{"type": "function", "name": "find"}]},
        {"type": "web_search"},
    ]
    history = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        *HELLO,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "web_search_call", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "old patch"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "applied"},
    ]
    custom, namespaced = http.post("/v1/responses", json={"input": history, "tools": tools}).json()["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "*** Begin\n")
    assert (namespaced["namespace"], namespaced["name"], namespaced["arguments"]) == ("mcp__docs__", "find", "{}")
    assert all(word in model.engine.prompts[-1] for word in ("Rules", "start: PATCH", "old patch", "applied"))


@pytest.mark.parametrize(
    ("path", "fields", "thinks", "budget"),
    [
        ("/v1/chat/completions", {"reasoning_effort": "none"}, False, None),
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, False, None),
        ("/v1/chat/completions", {"reasoning_budget_tokens": 0}, True, None),
        ("/v1/chat/completions", {"reasoning_budget_tokens": 9}, True, 9),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, False, None),
        ("/v1/messages", {"thinking": {"type": "disabled"}}, False, None),
        ("/v1/messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, True, None),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 2048}}, True, 2048),
    ],
)
def test_every_way_to_ask_for_thinking(model, http, path, fields, thinks, budget):
    assert http.post(path, json=BODIES[path] | fields).status_code == 200
    assert (model.engine.prompts[-1].endswith("<think>\n"), model.engine.requests[-1].thinking.budget) == (
        thinks,
        budget,
    )


@pytest.mark.parametrize(
    ("path", "beat"),
    [
        ("/v1/chat/completions", ": waiting"),
        ("/v1/messages", "event: ping"),
        ("/v1/responses", "event: response.in_progress"),
    ],
)
def test_heartbeats_repeat_while_nothing_is_written_and_a_drop_cancels(model, http, monkeypatch, path, beat):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    model.engine.pause_after = 0
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        beats = (line for line in response.iter_lines() if line == beat)
        assert [next(beats) for _ in range(3)] == [beat] * 3
    eventually(lambda: model.engine.cancelled)


def test_a_full_queue_is_429_with_retry_after(model, http):
    model.engine.pause_after = 0
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(http.post, "/v1/completions", json={"prompt": "a"}) for _ in range(2)]
        eventually(lambda: len(model.engine.requests) == 2)
        refused = http.post("/v1/messages", json={"messages": HELLO})
        model.engine.gate.set()
    assert (refused.status_code, refused.headers["retry-after"], refused.json()["error"]["type"]) == (
        429,
        "2",
        "rate_limit_error",
    )
    assert [reply.result().status_code for reply in waiting] == [200, 200]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", b'{"messages": [', "not valid JSON"),
        ("/v1/chat/completions", b"[" * 100_000, "nests deeper"),
        ("/v1/chat/completions", b'{"a":' * 70 + b"1" + b"}" * 70, "nests deeper"),
        ("/v1/chat/completions", b'{"temperature": NaN}', "NaN"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"text": "a"}]}]},
            "messages.0.content.0.type",
        ),
        ("/v1/chat/completions", {"n": 17}, "n: Input should be less than or equal to 16"),
        ("/v1/chat/completions", {"stop": ["a"] * 257}, "256 stop strings"),
        ("/v1/chat/completions", {"top_p": 3}, "top_p must be from 0 to 1"),
        ("/v1/chat/completions", {"reasoning_effort": "heroic"}, "effort must be one of"),
        ("/v1/chat/completions", {"tool_choice": {"function": {"name": "g"}}}, "not among the tools"),
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"const": 1}}}}},
            "can't be enforced",
        ),
        ("/v1/completions", {"prompt": [1, 2, 0.5]}, "prompt.2: Input should be a valid integer"),
        ("/v1/completions", {"prompt": []}, "prompt is empty"),
        ("/v1/completions", {"prompt": ["a"] * 513}, "up to 512"),
        ("/v1/responses", {"previous_response_id": "r"}, "keeps no conversations"),
        (
            "/v1/responses",
            {"input": [{"content": [{"type": "input_image", "image_url": "http://127.0.0.1:1/a.png"}]}], "tools": []},
            "fetches no URLs",
        ),
        ("/v1/messages", {"max_tokens": -2}, "max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_bad_request_is_a_400_that_says_why(http, path, body, words):
    response = http.post(path, content=body if isinstance(body, bytes) else json.dumps(BODIES[path] | body))
    assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert (
        response.json().get("type") == "error"
        if path == "/v1/messages"
        else isinstance(response.json()["error"]["code"], str)
    )


def test_odd_but_real_input_is_accepted_and_a_huge_body_is_not(model, http, monkeypatch):
    messages = [{"role": "user", "content": "cut \ud83d", "name": None}, {"role": "assistant", "content": None}, *HELLO]
    assert (
        http.post(
            "/v1/chat/completions", content=json.dumps({"messages": messages, "stop": None, "novel": 1})
        ).status_code
        == 200
    )
    assert "cut \ufffd" in model.engine.prompts[-1]
    assert http.get("/v1/nothing").json()["error"]["code"] == "not_found"
    monkeypatch.setattr(guards, "MAX_BODY_BYTES", 100)
    for content in (b" " * 101, iter([b" " * 60] * 2)):
        assert http.post("/v1/completions", content=content).status_code == 413


def test_without_a_key_foreign_pages_are_refused_and_with_one_it_is_required(model, http):
    def status(client, **headers):
        return client.post(
            "/v1/completions", json={"prompt": "a"}, headers={k.replace("_", "-"): v for k, v in headers.items()}
        ).status_code

    assert [
        status(http, origin=o)
        for o in ("https://a.example", "null", "http://localhost.a.example", "http://localhost:3000")
    ] == [403, 403, 403, 200]
    assert [status(http, host=host) for host in ("a.example", "[::1]:80", "localhost")] == [403, 200, 200]
    with scripted_server(model, api_key="sesame") as locked:
        assert status(locked) == status(locked, x_api_key="wrong") == locked.get("/metrics").status_code == 401
        assert (
            status(locked, authorization="Bearer sesame", origin="https://a.example")
            == status(locked, x_api_key="sesame")
            == 200
        )


@pytest.mark.parametrize(
    ("options", "let_in", "kept_out"),
    [
        ({}, ["app://obsidian.md", "tauri://localhost", "vscode-webview://1a", "http://tauri.localhost"], ["file://"]),
        ({"allow_origin": "https://a.example"}, ["https://a.example"], ["https://a-example", "https://a.example.b"]),
        ({"allow_origin": "*"}, ["https://b.example"], []),
    ],
)
def test_desktop_apps_and_named_pages_pass_the_preflight_and_no_others(model, options, let_in, kept_out):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    with scripted_server(model, **options) as http:
        for origin in let_in + kept_out:
            preflight = http.options("/v1/completions", headers={"origin": origin, **asking})
            for reply in (preflight, http.post("/v1/completions", json={"prompt": "a"}, headers={"origin": origin})):
                allowed = reply.headers.get("access-control-allow-origin")
                assert (reply.is_success, allowed) == ((True, origin) if origin in let_in else (False, None))
