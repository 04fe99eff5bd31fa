"""Every format, under the real templates of the mixture-of-experts models that speak it."""

import json
from dataclasses import replace
from functools import cache

import pytest

from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.prompt.prompter import WRAP_UP
from tests.support.puppet import Puppet

TEMPLATES = {
    "Cohere2MoE": "Cohere",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "GigaChat3-10B-A1.8B": "GigaChat",
    "GigaChat3.1-10B-A1.8B": "GigaChat",
    "IFM-K2-Horizon": "K2 Horizon",
    "Kimi-K2-Instruct": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "Kimi-K3": "Kimi K3",
    "LFM2-8B-A1B": "LFM2",
    "LFM2.5-8B-A1B": "LFM2",
    "LFM3": "Qwen XML",
    "MiniMax-M1": "MiniMax M1",
    "MiniMax-M2": "MiniMax M2",
    "MiniMax-M3": "MiniMax M3",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen XML",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron 2",
    "ByteDance-Seed-OSS": "Seed",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "StepFun3.5-Flash": "Qwen XML",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek DSML",
    "deepseek-ai-DeepSeek-V4": "DeepSeek DSML",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "DeepSeek DSML",
    "google-gemma-4-31B-it": "Gemma 4",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite",
    "ibm-granite-granite-4.0": "Hermes",
    "inclusionai-ling-3.0-flash": "GLM",
    "llama-cpp-deepseek-r1": "DeepSeek V3",
    "llm-jp-llm-jp-4.1-8b-thinking": "Harmony",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral list",
    "moonshotai-Kimi-K2": "Kimi K2",
    "muse-spark": "Muse",
    "openai-gpt-oss-120b": "Harmony",
    "poolside-Laguna-S-2.1": "GLM",
    "poolside-Laguna-XS.2": "GLM",
    "tencent-Hy3": "Hunyuan",
    "thinkingmachines-Inkling": "Inkling",
    "thinkingmachines-Inkling-2-Small": "Inkling",
    "upstage-Solar-Open-100B": "Solar",
}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


STOP = closed(hot={"type": "boolean"}, zip={"type": "string", "maxLength": 5})
SCHEMA = closed(
    days={"type": "integer", "minimum": 1, "maximum": 9},
    route={"type": "array", "items": {"$ref": "#/$defs/Stop"}},
    unit={"enum": ["C", "F"]},
) | {"$defs": {"Stop": STOP}}
WEATHER = Tool("weather", "Gets the weather.", SCHEMA)
NOTE = Tool("note", "Keeps a note.", closed(body={"type": "string"}, code={"type": "string"}))
FORECAST = {"name": "weather", "arguments": {"days": 3, "route": [{"hot": True, "zip": "00501"}], "unit": "C"}}
MEMO = {"name": "note", "arguments": {"body": 'Say "hi" <b>,\n  é \\ `x` <think>', "code": "5003"}}
QUESTION = Turn(messages=[Message("user", ["Weather?"])], tools=[WEATHER, NOTE], effort="high", max_tokens=1000)
THOUGHT = "I should look."

pytestmark = pytest.mark.slow  # the templates are downloaded


@pytest.fixture(scope="module")
def puppets(real_template, tmp_path_factory):
    return cache(lambda name: Puppet(tmp_path_factory.mktemp("puppet"), real_template(name)))


@pytest.fixture(params=TEMPLATES)
def puppet(request, puppets):
    found = puppets(request.param)
    assert (found.format.name, found.prompter.notices) == (TEMPLATES[request.param], [])
    return found


def text_of(prompt):
    return "".join(part for part in prompt.parts if isinstance(part, str))


def script(puppet, turn, *, thought=THOUGHT, text="", calls=()):
    """A reply in the puppet's format, and the reasoning that it holds."""
    format_, opening = puppet.format, puppet.prompter.prompt(turn).opening
    thoughts, reply = format_.thoughts, ""
    is_free = not (turn.forces_call or turn.schema or turn.effort == "none")
    if thinks := bool(thoughts and (is_free or opening == layout(thoughts.openers[0]).write())):
        reply = layout(thoughts.openers[0]).write() + thought + layout(thoughts.closers[0]).write()
    reply += layout(format_.answer).write() + text if text else ""
    if text and calls and format_.turn_start:
        reply += layout(thoughts.closers[0]).write()
    return (reply + format_.calls.write(calls)).removeprefix(opening), thought * thinks


def calls_of(reply):
    assert all(call.whole for call in reply.calls), reply.calls
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in reply.calls]


def most_calls(puppet):
    return [FORECAST, MEMO] if puppet.format.calls.parallel else [FORECAST]


def assert_fits(arguments):
    assert arguments.keys() == {"days", "route", "unit"} and 1 <= arguments["days"] <= 9
    assert arguments["unit"] in ("C", "F")
    for stop in arguments["route"]:
        assert stop.keys() == {"hot", "zip"} and isinstance(stop["hot"], bool) and len(stop["zip"]) <= 5


def test_calls_as_the_template_writes_them_are_read_back(puppet):
    calls = [ToolCall(call["name"], json.dumps(call["arguments"]), call["name"]) for call in most_calls(puppet)]
    results = [Message("tool", ["Sleet"], call_id=call.id) for call in calls]
    later = replace(QUESTION, messages=[*QUESTION.messages, Message("assistant", calls=calls), *results])
    written = text_of(puppet.prompter.prompt(later)).rpartition("Weather?")[2].partition("Sleet")[0]
    calling = puppet.format.calls
    start = min(
        place for opening in calling.openings(calling.openers or [""]) if (place := opening.find(written)) is not None
    )
    before = script(puppet, QUESTION)[0]
    assert calls_of(puppet.reply(QUESTION, before + written[start:])) == most_calls(puppet)
    assert not puppet.steered


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tool_choice": "required"},
        {"tool_choice": "required", "effort": "none"},
        {"schema": STOP},
        {"strict": True},
    ],
    ids=["auto", "forced", "forced at once", "beside a schema", "strict"],
)
def test_a_model_that_keeps_to_its_format_is_never_steered(puppet, options):
    strict = {"tools": [replace(tool, strict=True) for tool in QUESTION.tools]}
    turn = replace(QUESTION, **(strict if "strict" in options else options))
    text, thought = script(puppet, turn, calls=most_calls(puppet))
    reply = puppet.reply(turn, text)
    assert not puppet.steered, puppet.written
    assert (reply.reasoning, reply.text, reply.finish.reason) == (thought, "", "tool_calls")
    assert calls_of(reply) == most_calls(puppet)


@pytest.mark.parametrize("effort", ["high", "none"])
def test_an_answer_has_no_markup(puppet, effort):
    for options in ({}, {"tools": []}, {"schema": STOP}):
        turn = replace(QUESTION, effort=effort, **options)
        answer = '{"hot": true, "zip": "1"}'
        text, thought = script(puppet, turn, text=answer)
        reply = puppet.reply(turn, text)
        assert (reply.reasoning, reply.text, reply.finish.reason) == (thought, answer, "end_of_turn")


def test_a_model_that_writes_noise_is_held_to_a_forced_call_and_to_a_schema(puppet):
    for seed, effort in enumerate(["high", "none"]):
        turn = replace(QUESTION, effort=effort, max_tokens=4000)
        reply = puppet.reply(replace(turn, named_tool="weather"), "", seed=seed)
        assert (reply.text, reply.finish.reason) == ("", "tool_calls"), puppet.written
        (call,) = calls_of(reply)
        assert_fits(call["arguments"])
        reply = puppet.reply(replace(turn, tools=[], schema=SCHEMA), "", seed=seed)
        assert_fits(json.loads(reply.text))


def test_an_open_call_is_held_to_a_real_name_and_is_finished(puppet):
    if not puppet.format.calls.openers:
        return  # a bare object with another name is an answer
    turn = replace(QUESTION, tools=[WEATHER], max_tokens=4000)
    text = script(puppet, turn, text="Well.", calls=[FORECAST])[0]
    before, _, after = text.rpartition("weather")
    reply = puppet.reply(turn, f"{before}wrong_weather{after}", resume="weather")
    assert puppet.steered and (reply.text.strip(), calls_of(reply)) == ("Well.", [FORECAST]), puppet.written
    reply = puppet.reply(replace(turn, max_tokens=250), text.partition("days")[0], seed=1)
    assert puppet.steered and (reply.calls[0].whole or reply.finish.reason == "max_tokens"), "it can't just stop"


def test_a_mention_is_text_and_a_real_call_ends_the_thinking(puppet):
    calls = puppet.format.calls
    tag, example = layout(calls.opener).write().rstrip("[ \n"), calls.write([FORECAST])
    if not puppet.format.skipped:  # where some are, the tags are the reply's very frame
        mention = f"Write {tag} first, as in\n```\n{example}\n```\nor `{tag}`."
        text, thought = script(puppet, QUESTION, thought=mention, text=mention)
        reply = puppet.reply(QUESTION, text)
        assert (reply.reasoning, reply.text, reply.calls, puppet.steered) == (thought, mention, [], False)
    for turn in (QUESTION, replace(QUESTION, tool_choice="required")):
        text, thought = script(puppet, turn)
        if thought:
            reply = puppet.reply(turn, text.partition(THOUGHT)[0] + THOUGHT + example)
            assert (reply.reasoning, reply.text, calls_of(reply)) == (THOUGHT, "", [FORECAST])


def test_under_tool_choice_none_no_markup_shows_wherever_the_reply_ends(puppet):
    turn = replace(QUESTION, tool_choice="none")
    text = script(puppet, turn, text="Well.", calls=[FORECAST])[0]
    reply = puppet.reply(turn, text)
    assert (reply.text, reply.calls, reply.finish.reason) == ("Well.", [], "end_of_turn")
    for missing in range(1, 3) if puppet.format.calls.openers else ():
        reply = puppet.reply(replace(turn, max_tokens=reply.finish.output_tokens - 1), text)
        assert "Well.".startswith(reply.text) and not reply.calls, missing


def test_a_budget_closes_the_thinking_and_the_answer_follows(puppet):
    turn = replace(QUESTION, tools=[], thinking_budget=20, max_tokens=200)
    text, thought = script(puppet, turn, thought="a" * 100)
    if thought:
        reply = puppet.reply(turn, text.partition("a" * 100)[0] + "a" * 100)
        assert reply.reasoning.endswith("a" + WRAP_UP) and set(reply.text) == {"a"}
        assert len(reply.reasoning.removesuffix(WRAP_UP) + reply.text) == 100


@pytest.mark.parametrize("name", ["openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def test_thinking_that_is_taken_up_again_after_the_budget_is_wrapped_up_once(puppets, name):
    puppet, turn = puppets(name), replace(QUESTION, thinking_budget=20)
    again = layout(puppet.format.thoughts.openers[0]).write().removeprefix(puppet.format.turn_start) + "a" * 30
    reply = puppet.reply(turn, again * 4)
    assert reply.reasoning.count(WRAP_UP) == 1 and reply.text.endswith("a" * 30)


def test_forced_calls_may_end_with_a_line_break(puppets):
    puppet, turn = puppets("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"), replace(QUESTION, tool_choice="required")
    assert calls_of(puppet.reply(turn, script(puppet, turn, calls=[MEMO])[0] + "\n")) == [MEMO]


def test_a_grammar_that_forces_text_without_end_holds_nothing_up(puppets):
    turn = replace(QUESTION, tools=[], grammar='start: "x" /a+/ /a+/\n%llguidance {"no_forcing": true}', max_tokens=8)
    assert puppets("Qwen3-Coder").reply(turn, "no").text == "xaaaaaaa"


def test_a_model_that_is_steered_writes_a_tag_as_its_token(puppets):
    puppet = puppets("Kimi-K2-Instruct")
    puppet.reply(replace(QUESTION, named_tool="weather", max_tokens=2), "No.")
    assert puppet.written == "<|tool_calls_section_begin|><|tool_call_begin|>"
