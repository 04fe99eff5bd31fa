"""What becomes of each field, from a body's bytes to the reply's, with no server between."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest
from anthropic.types.beta import message_create_params
from hypothesis import given, settings
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from strata_cli.base.errors import RequestError
from strata_cli.base.sampling import DEFAULT_ORDER, Sampling, Stage
from strata_cli.server.apis.llama_server import CompletionBody, InfillBody
from strata_cli.server.apis.ollama_input import ChatBody, GenerateBody
from strata_cli.server.apis.shapes import SHAPE_FIELDS
from strata_cli.server.apis.unsupported import UNSUPPORTED
from strata_cli.server.apis.vectors import EmbeddingsBody, OllamaEmbedBody, RerankBody
from strata_cli.server.errors import ApiError
from strata_cli.server.guards import parse_body
from tests.support.asking import (
    CHAT,
    COMPLETIONS,
    HELLO,
    HUE,
    MESSAGES,
    RESPONSES,
    TALKING,
    ask,
    call,
    step,
    tool,
    user,
)
from tests.support.bodies import APIS, BODIES, answer
from tests.support.scripted import ScriptedModel
from tests.support.tiny import THINKING_CHATML


@pytest.mark.parametrize("api", APIS)
def test_every_spelling_of_a_shape_reaches_the_grammar(api):
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": HUE}}
    formats = [wrapped, {"type": "json_schema", "json_schema": HUE}, {"type": "json_object", "schema": HUE}]
    for fields in [
        *({"response_format": each} for each in formats),
        *({name: HUE} for name in ("json_schema", "guided_json", "response_schema", "format")),
        *({name: 'root ::= "teal"'} for name in ("grammar", "guided_grammar", "ebnf")),
        *({name: {"format": {"type": "json_schema", "schema": HUE}}} for name in ("text", "output_config")),
        *({"structured_outputs": each} for each in ({"json": HUE}, {"regex": "teal"}, {"choice": ["teal"]})),
        {"output_format": {"type": "json_schema", "schema": HUE}},
        {"guided_json": json.dumps(HUE)},
        {"guided_regex": "teal", "response_format": {"type": "json_object"}},
        {"guided_choice": ["teal"]},
    ]:
        assert "teal" in ask(api, **fields).request.grammar, fields
    assert ask(api, grammar="", response_format={"type": "text"}, json_schema=None).request.grammar is None


@pytest.mark.parametrize("api", APIS)
def test_llama_servers_samplers_and_ends_reach_the_engine(api):
    asked = {"mirostat": 2, "typical_p": 0.5, "dry_multiplier": 0.8, "xtc_probability": 0.5, "repeat_last_n": -1}
    request = ask(api, min_tokens=3, stop_token_ids=[7], dry_sequence_breakers='["\\n"]', **asked).request
    assert request.sampling == Sampling(dry_sequence_breakers=("\n",), **asked)
    assert (request.min_tokens, request.stop_tokens) == (3, [7])
    for order in ("tk", "temp;top-k", ["Temperature", "tfs_z", "top_k", "top_k"]):
        assert ask(api, samplers=order).request.sampling.samplers == (Stage.TEMPERATURE, Stage.TOP_K)


@pytest.mark.parametrize("api", APIS)
def test_every_value_that_means_off_is_taken(api):
    off = {"top_n_sigma": -1, "adaptive_target": -0.01, "typical_p": 1, "mirostat": 0, "seed": -1, "min_keep": 0}
    request = ask(api, max_tokens=-1, n_probs=0, top_a=0, tfs_z=1, samplers=list(DEFAULT_ORDER), **off).request
    assert (request.sampling, request.max_tokens, request.logprobs) == (Sampling(), None, None)


def test_responses_echoes_the_cap_that_was_sent():
    prewarm = {"prompt_cache_options": {"prewarm": True}}
    assert ask(RESPONSES, max_output_tokens=9, **prewarm).reply["max_output_tokens"] == 9
    assert ask(RESPONSES, max_output_tokens=-1).reply["max_output_tokens"] is None


@pytest.mark.parametrize("api", [CHAT, COMPLETIONS])
def test_n_probs_asks_for_log_probabilities(api):
    assert ask(api, n_probs=10).request.logprobs == 10


@pytest.mark.parametrize("api", APIS)
def test_what_is_not_honoured_is_refused_by_name_unless_it_asks_for_nothing(api):
    names = UNSUPPORTED.keys() - APIS[api].Body.model_fields.keys()
    for name in names:
        with pytest.raises(RequestError, match=f"^{name} isn't supported"):
            ask(api, **{name: 7})
    assert ask(api, **{name: (*UNSUPPORTED[name][0], None)[0] for name in names}).reply


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": HUE}, "json_schema and grammar"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        (CHAT, {"guided_json": "{"}, "guided_json must be"),
        (COMPLETIONS, {"json_schema": {"not": {}}}, "json_schema can't be enforced"),
        (MESSAGES, {"messages": user({"type": "tool_use", "name": "f"})}, "Only the assistant's"),
        (CHAT, {"messages": step(CHAT, "")[:1], "continue_final_message": True}, "can't be continued"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "can't set tools"),
        (CHAT, {"tools": [tool(CHAT, "f"), tool(CHAT, "f", description="Other")]}, "Two different tools"),
        (RESPONSES, {"input": [*HELLO, {"type": "hologram"}]}, "'hologram'"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": -2}, "repeat_last_n"),
        (CHAT, {"mirostat": 3}, "mirostat"),
        (CHAT, {"dry_multiplier": 1, "dry_sequence_breakers": ["x" * 41]}, "dry_sequence_breakers"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "web_search is a hosted"),
        (CHAT, {"tools": [{"type": "function", "name": "f"}]}, 'inside a "function"'),
        (RESPONSES, {"tools": [tool(CHAT, "f")]}, "has no name"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search is a hosted"),
        (RESPONSES, {"tools": [tool(RESPONSES, "f"), {"type": "mcp"}], "tool_choice": {"type": "mcp"}}, "mcp is a hos"),
        (RESPONSES, {"tools": [tool(RESPONSES, "f"), {"type": "local_shell"}]}, "built-in tool local_shell"),
        (MESSAGES, {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}, "web_fetch is a hosted"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tool bash_20250124"),
        (MESSAGES, {"tools": [tool(MESSAGES, f"f{n}") for n in range(1025)]}, "1,024 tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(api, fields, words):
    with pytest.raises(RequestError, match=words):
        ask(api, **fields)


def test_other_servers_names_for_sampling_and_length():
    fields = {"n_predict": 1, "repetition_penalty": 1.5, "logit_bias": [[7, False], [8, 2]], "stop_sequences": ["x"]}
    request = ask(CHAT, **fields).request
    assert (request.max_tokens, request.stops, request.sampling.repeat_penalty) == (1, ["x"], 1.5)
    assert request.sampling.logit_bias == {7: float("-inf"), 8: 2}


@pytest.mark.parametrize("api", APIS)
def test_a_cache_salt_reaches_the_engine(api):
    assert [ask(api, cache_salt=salt).request.cache_scope.salt for salt in ("ann", None)] == ["ann", ""]


@pytest.mark.parametrize("api", TALKING)
def test_a_hosted_tool_beside_the_clients_own_is_skipped(api):
    prompt = ask(api, tools=[{"type": "web_search", "name": "web_search"}, tool(api, "find")]).prompt
    assert "About find" in prompt and "web_search" not in prompt


@pytest.mark.parametrize("api", [CHAT, RESPONSES])
def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(api):
    tools = [tool(api, "erase"), tool(api, "list")]
    allowed = {"mode": "required", "tools": tools[1:]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if api == CHAT else allowed)}
    narrowed = ask(api, tools=tools, tool_choice=choice)
    assert narrowed.prompt == ask(api, tools=tools).prompt
    assert "list" in narrowed.request.grammar and "erase" not in narrowed.request.grammar


def test_a_custom_tool_gets_bare_text_and_its_calls_can_be_sent_back():
    says = call("edit", diff="-a\n+b")
    chat = ask(CHAT, says=says, tools=[{"type": "custom", "custom": {"name": "edit"}}])
    message = chat.reply["choices"][0]["message"]
    pieces = [piece["custom"] for event in chat.events for piece in event["choices"][0]["delta"].get("tool_calls", ())]
    assert message["tool_calls"][0]["custom"] == {"name": "edit", "input": "-a\n+b"} == pieces[0] | pieces[1]
    assert '"input": "-a\\n+b"' in ask(CHAT, [*HELLO, message, *HELLO]).prompt
    assert ask(RESPONSES, says=says, tools=[{"type": "custom", "name": "edit"}]).reply["output"][0]["input"] == "-a\n+b"


def test_the_older_functions_are_answered_in_their_own_form():
    asked = ask(CHAT, says=call("f", hue="teal") * 2, functions=[tool(CHAT, "f")["function"]])
    (choice,) = asked.reply["choices"]
    assert choice["message"]["function_call"] == {"name": "f", "arguments": '{"hue": "teal"}'}
    assert choice["finish_reason"] == asked.events[-1]["choices"][0]["finish_reason"] == "function_call"
    history = [*HELLO, choice["message"], {"role": "function", "name": "f", "content": "Painted"}]
    assert re.search("teal.*Painted", ask(CHAT, history).prompt, re.DOTALL)


def test_a_deferred_tool_is_defined_where_it_is_first_referenced_and_can_then_be_called():
    tools = [tool(MESSAGES, "find"), *(tool(MESSAGES, name, defer_loading=True) for name in ("deploy", "unused"))]
    found = step(MESSAGES, [{"type": "tool_reference", "tool_name": "deploy"}])
    first, later = ask(MESSAGES, tools=tools[:1]), ask(MESSAGES, HELLO + found * 2, call("deploy"), tools=tools)
    assert later.prompt.startswith(first.prompt) and later.reply["content"][0]["name"] == "deploy"
    assert (later.prompt.count("About deploy"), later.prompt.count("About unused")) == (1, 0)
    hosted_search = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    assert "About unused" in ask(MESSAGES, tools=[*tools, hosted_search]).prompt
    assert "About unused" in ask(MESSAGES, tools=tools, tool_choice={"type": "tool", "name": "unused"}).prompt


def test_a_clients_tool_search_loads_tools_on_responses():
    tools = [{"type": "tool_search", "execution": "client"}]
    first = ask(RESPONSES, says=call("tool_search", query="ship"), tools=tools)
    (search,) = first.reply["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "ship"})
    found = [{"type": "namespace", "name": "ci", "tools": [tool(RESPONSES, "deploy", defer_loading=True)]}]
    history = [*HELLO, search, {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}]
    later = ask(RESPONSES, history, call("ci__deploy"), tools=tools)
    assert later.prompt.startswith(first.prompt) and "About deploy" in later.prompt
    assert [(item["namespace"], item["name"]) for item in later.reply["output"]] == [("ci", "deploy")]


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (COMPLETIONS, {"prompt": [0.5] * 20_000}),
        (COMPLETIONS, {"prompt": [[0.5] * 100] * 200}),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {f"k{n}": 1 for n in range(10_000)}, "stop": [1] * 10_000}),
        (CHAT, {"messages": user(*[1] * 20_000), "tools": [1] * 20_000}),
        (MESSAGES, {"messages": user({"type": "tool_result", "content": [1] * 20_000}), "system": [1] * 20_000}),
        (MESSAGES, {"messages": user(*["a"] * 20_000)}),
        (RESPONSES, {"input": [1] * 20_000, "include": [1] * 20_000}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_items_are_refused_at_the_first(api, body):
    data = json.dumps(body).encode()
    tracemalloc.start()
    with pytest.raises(ApiError, match=r"\.0"):
        parse_body(data, APIS[api].Body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 10**6


@pytest.mark.parametrize(("item", "count", "words"), [(b"{},", 10**5, "objects"), (b"0,", 4 * 10**6 + 1, "commas")])
def test_too_many_values_are_refused(item, count, words):
    with pytest.raises(ApiError, match=words):
        parse_body(b'{"messages": [' + item * count + b"{}]}", APIS[CHAT].Body)


@pytest.mark.slow
@settings(max_examples=400)
@given(BODIES)
def test_any_body_is_answered_or_refused_with_a_reason(case):
    api, data = case
    model = ScriptedModel("Hm.</think>Hi" + call("a", b="\ud83d"), template=THINKING_CHATML)
    try:
        reply, events = answer(model, api, data)
    except (ApiError, RequestError) as error:
        assert 10 < len(str(error).encode()) < 1000
    else:
        assert events and json.dumps([reply, model.engine.prompts], ensure_ascii=False, allow_nan=False).encode()


def test_the_manual_names_every_field_that_the_sdks_or_the_server_know():
    manual = "".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[2] / "docs").glob("api*.md"))
    known = {*UNSUPPORTED, *SHAPE_FIELDS, *(name for api in APIS.values() for name in api.Body.model_fields)}
    bodies = (CompletionBody, InfillBody, ChatBody, GenerateBody, EmbeddingsBody, OllamaEmbedBody, RerankBody)
    known |= {name for body in bodies for name in body.model_fields}
    for params in (
        chat_params.CompletionCreateParamsBase,
        completion_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
        message_create_params.MessageCreateParamsBase,
    ):
        known |= params.__annotations__.keys()
    assert known - set(re.findall(r"`(\w+)", manual)) == set()
