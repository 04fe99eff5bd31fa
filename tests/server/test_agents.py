"""Granite calls a tool, reads its result and answers, streamed through the official SDKs."""

import json

import anthropic
import openai
import pytest

from tests.support.program import serving

QUESTION = {"role": "user", "content": "What is the weather in Paris right now? Use the tool."}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"temperature": "17 C", "sky": "rain"}'


@pytest.fixture(scope="module")
def url(granite):
    with serving(granite, "--max-context", 2048) as server:
        yield server.url


def test_chat(url):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]

    def ask():
        tools = [{"type": "function", "function": {**TOOL, "parameters": CITY}}]
        with client.chat.completions.stream(
            model="any", messages=messages, tools=tools, temperature=0, max_tokens=150
        ) as stream:
            return stream.get_final_completion().choices[0]

    first = ask()
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = ask()
    assert second.finish_reason == "stop" and "17" in second.message.content


def test_messages(url):
    client, messages = anthropic.Anthropic(base_url=url, api_key="none"), [QUESTION]

    def ask():
        options = {"tools": [{**TOOL, "input_schema": CITY}], "extra_body": {"temperature": 0}}
        with client.messages.stream(model="any", messages=messages, max_tokens=150, **options) as stream:
            return stream.get_final_message()

    first = ask()
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": RESULT}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask()
    assert second.stop_reason == "end_turn" and "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_responses(url):
    client, items = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]

    def ask():
        tools = [{"type": "function", **TOOL, "parameters": CITY}]
        with client.responses.stream(
            model="any", input=items, tools=tools, temperature=0, max_output_tokens=150
        ) as stream:
            return stream.get_final_response()

    call = ask().output[-1]
    assert json.loads(call.arguments) == {"city": "Paris"}
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "17" in ask().output_text
