import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_cli.chat.families import GRANITE, HARMONY, HERMES, QWEN_XML
from strata_cli.chat.formats.base import Expectation
from strata_cli.chat.prompter import make_parser
from strata_cli.chat.transcript import Transcript
from strata_cli.engine.output.reply import Reply
from strata_cli.engine.types.events import FinishReason

PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "hot": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
}
TOOLS = {"f": {"type": "object", "properties": PROPERTIES}}
THINKER, XML = replace(HERMES, thinks=True), replace(QWEN_XML, thinks=True)
CALL = '<tool_call>\n{"name": "f", "arguments": {"zip": "a}\\"<"}}\n</tool_call>'
WHOLE = ("f", '{"zip": "a}\\"<"}', True)
HARMONY_CALL = '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days": 2}'


def parse(family, pieces, stops=(), cause=FinishReason.END_OF_TURN, **expected):
    reply, whole = Reply(stops, make_parser(Expectation(family, **{"tools": TOOLS, **expected}))), Transcript()
    for piece in pieces:
        if not reply.is_over:
            whole.add(reply.feed(piece.encode()))
    events, reason, _ = reply.finish(cause)
    whole.add(events)
    return whole.reasoning, whole.text, [(call.name, call.arguments, call.whole) for call in whole.calls], reason


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


CASES = [
    (THINKER, "<think>\nHm.\n</think>\n\nHi <think>", {}, ("Hm.", "Hi <think>", [], "end_of_turn")),
    (THINKER, "Hm.</think>Hi", {"opening": "<think>"}, ("Hm.", "Hi", [], "end_of_turn")),
    (THINKER, "Hm." + CALL, {"opening": "<think>"}, ("Hm.", "", [WHOLE], "tool_calls")),
    (THINKER, " more", {"continues_answer": True}, ("", " more", [], "end_of_turn")),
    (HERMES, f"Let me.\n{CALL}\n{CALL}\n", {}, ("", "Let me.\n", [WHOLE, WHOLE], "tool_calls")),
    (HERMES, f"{CALL}\n{CALL} and more", {"one_call": True}, ("", "", [WHOLE], "tool_calls")),
    (HERMES, CALL, {"tools": {}}, ("", CALL, [], "end_of_turn")),
    (HERMES, "Use <tool_call> tags, or <tool_c", {}, ("", "Use <tool_call> tags, or <tool_c", [], "end_of_turn")),
    (HERMES, '<tool_call>{"x": [1]}</tool_call>', {}, ("", '<tool_call>{"x": [1]}</tool_call>', [], "end_of_turn")),
    (
        HERMES,
        '<tool_call>{"arguments": "{\\"days\\": 1}", "name": "f"}',
        {},
        ("", "", [("f", '{"days": 1}', True)], "tool_calls"),
    ),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": }}', {}, ("", "}", [("f", '{"a": }', False)], "end_of_turn")),
    (HERMES, CALL[:47], {"cause": FinishReason.MAX_TOKENS}, ("", "", [("f", '{"zip": ', False)], "max_tokens")),
    (HERMES, CALL[:20], {"cause": FinishReason.MAX_TOKENS, "forced_call": True}, ("", "", [], "max_tokens")),
    (HERMES, CALL[:-4], {"cause": FinishReason.MAX_TOKENS}, ("", "", [WHOLE], "max_tokens")),
    (THINKER, f"<think>zip</think>z{CALL}ip zip!", {"stops": ["zip"]}, ("zip", "zip ", [WHOLE], "stop_string")),
    (
        GRANITE,
        '<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g"}]',
        {},
        ("", "", [("f", "{}", True), ("g", "{}", True)], "tool_calls"),
    ),
    (
        GRANITE,
        '<tool_call>[{"name": "f", "parameters": {"days": 1}}]',
        {},
        ("", "", [("f", '{"days": 1}', True)], "tool_calls"),
    ),
    (
        XML,
        xml(zip="00501", days=3, hot="True", note="null", other=[1]),
        {},
        ("", "", [("f", '{"zip": "00501", "days": 3, "hot": true, "note": null, "other": [1]}', True)], "tool_calls"),
    ),
    (
        XML,
        xml(zip=' "a"\n<b>\n', days="many", note="12"),
        {},
        ("", "", [("f", json.dumps({"zip": ' "a"\n<b>\n', "days": "many", "note": "12"}), True)], "tool_calls"),
    ),
    (
        XML,
        xml(zip="00501")[:-30],
        {"cause": FinishReason.MAX_TOKENS},
        ("", "", [("f", '{"zip": "00501', False)], "max_tokens"),
    ),
    (XML, "<tool_call>\n<function=a b>", {}, ("", "<tool_call>\n<function=a b>", [], "end_of_turn")),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi",
        {},
        ("Hm.", "Hi", [], "end_of_turn"),
    ),
    (
        HARMONY,
        "Hm.<|end|>" + HARMONY_CALL,
        {"opening": "<|channel|>analysis<|message|>"},
        ("Hm.", "", [("f", '{"days": 2}', True)], "tool_calls"),
    ),
    (
        HARMONY,
        " to=functions.f<|channel|>commentary json<|message|>{}",
        {},
        ("", "", [("f", "{}", True)], "tool_calls"),
    ),
]


@pytest.mark.parametrize(("family", "text", "options", "expected"), CASES)
def test_parses_whole_and_letter_by_letter(family, text, options, expected):
    assert parse(family, [text], **options) == parse(family, text, **options) == expected


FRAGMENTS = [
    *THINKER.tags, *GRANITE.tags, *HARMONY.tags, CALL, xml(zip="1", days=2), HARMONY_CALL, "analysis", "final",
    "<function=f>", "</function>", "<parameter=zip>", "<parameter=days>", "</parameter>", '{"name": "f"',
    ', "arguments": ', *'{}[],"\\ \n<>a1',
]  # fmt: skip


@pytest.mark.parametrize("family", [THINKER, XML, GRANITE, HARMONY], ids=lambda family: family.name)
@given(
    st.lists(st.sampled_from(sorted(FRAGMENTS)), max_size=14),
    st.lists(st.integers(0, 200), max_size=20),
    st.booleans(),
    st.booleans(),
)
def test_any_chunking_gives_the_same_result(family, fragments, cuts, opened, one_call):
    text, cuts = "".join(fragments), sorted(cuts)
    options = {"one_call": one_call, "opening": "<think>" if opened and family in (THINKER, XML) else ""}
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    result = parse(family, [text], **options)
    assert parse(family, pieces, **options) == parse(family, text, **options) == result
    assert all(isinstance(json.loads(arguments, strict=False), dict) for _, arguments, whole in result[2] if whole)
