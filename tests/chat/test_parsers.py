import json
import random
import re
from dataclasses import replace
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.conversation import Tool
from strata_cli.chat.formats.detection import FORMATS
from strata_cli.chat.formats.glm import GLM
from strata_cli.chat.formats.granite import GRANITE
from strata_cli.chat.formats.harmony import HARMONY
from strata_cli.chat.formats.hermes import HERMES
from strata_cli.chat.formats.lfm import LFM
from strata_cli.chat.formats.llama import LLAMA
from strata_cli.chat.formats.minimax import MINIMAX_2
from strata_cli.chat.formats.qwen_xml import QWEN_XML
from strata_cli.chat.markup.format import THINK
from strata_cli.chat.markup.grammars import call_grammar
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.markup.parser import Expectation, ReplyParser
from strata_cli.engine.output.processor import OutputProcessor
from strata_cli.engine.types.events import FinishReason

PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "hot": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
}
TOOLS = {"f": Tool("f", parameters={"type": "object", "properties": PROPERTIES, "required": ["zip", "days"]})}
THINKER, XML = replace(HERMES, thoughts=THINK), replace(QWEN_XML, thoughts=THINK)
CALL = '<tool_call>\n{"name": "f", "arguments": {"zip": "a}\\"<"}}\n</tool_call>'
WHOLE = ("f", '{"zip": "a}\\"<"}', True)
HARMONY_CALL = '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days": 2}'


def parse(format_, pieces, stops=(), cause=FinishReason.END_OF_TURN, **expected):
    reply, whole = (
        OutputProcessor(stops, ReplyParser(Expectation(format_, **{"tools": TOOLS, **expected}))),
        CollectedReply(),
    )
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
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": }}', {}, ("", "", [("f", '{"a": ', False)], "broken_call")),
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
        {"opening": "<|start|>assistant"},
        ("", "", [("f", "{}", True)], "tool_calls"),
    ),
]


@pytest.mark.parametrize(("format_", "text", "options", "expected"), CASES)
def test_parses_whole_and_letter_by_letter(format_, text, options, expected):
    assert parse(format_, [text], **options) == parse(format_, text, **options) == expected


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


PAIR = {"zip": "1", "days": 2}
NEAR_MISSES = [
    (HERMES, hermes('{"zip": "a\nb\tc"}'), {"zip": "a\nb\tc"}),
    (HERMES, hermes(r'{"zip": "C:\dir\user \'"}'), {"zip": "C:\\dir\\user '"}),
    (HERMES, hermes("{'hot': True, note: None, 'days': [1,],}"), {"hot": True, "note": None, "days": [1]}),
    (HERMES, hermes('{"days": 2}').replace("}}", "}"), {"days": 2}),
    (HERMES, hermes('{"days": 2}').replace("}}", "}}}"), {"days": 2}),
    (HERMES, hermes('"{\\"days\\": 2}"'), {"days": 2}),
    (HERMES, hermes("null"), {}),
    (HERMES, hermes('{"days": 9e999}'), {"days": "9e999"}),
    (HERMES, '<tool_call>\n{"arguments": {"days": 2}, "name": "f"}\n</tool_call>', {"days": 2}),
    (HERMES, '<tool_call>[{"type": "function", "name": "f", "parameters": {}}]</tool_call>', {}),
    (XML, xml(**PAIR).replace("</parameter>\n", "", 1), PAIR),
    (XML, xml(**PAIR).replace("2\n</parameter>", "2"), PAIR),
    (XML, xml(**PAIR).replace("</function>\n", ""), PAIR),
    (XML, xml(**PAIR).removeprefix("<tool_call>\n"), PAIR),
    (XML, xml(**PAIR).removesuffix("\n</tool_call>"), PAIR),
    (XML, xml(**PAIR).replace("\n", ""), PAIR),
    (XML, xml(other="{'a': [True]}"), {"other": {"a": [True]}}),
    (
        XML,
        xml(zip="<parameter=x>\n</function>\n</tool_call> ok"),
        {"zip": "<parameter=x>\n</function>\n</tool_call> ok"},
    ),
    (GLM, GLM.calls.write([{"name": "f", "arguments": PAIR}]).replace("</arg_value>", ""), PAIR),
    (
        GLM,
        "<tool_call>\nf<arg_key>zip</arg_key><arg_value></tool_call>.</arg_value></tool_call>",
        {"zip": "</tool_call>."},
    ),
    (MINIMAX_2, MINIMAX_2.calls.write([{"name": "f", "arguments": PAIR}]).replace("</parameter>", ""), PAIR),
    (LFM, "<|tool_call_start|>[f(zip='1', hot=False)]<|tool_call_end|>", {"zip": "1", "hot": False}),
    (LLAMA, '{"name": "f", "parameters": {"days": 2}}', {"days": 2}),
]


def matcher_of(format_):
    matcher = LLMatcher(LLTokenizer("byte"), call_grammar(format_.calls, list(TOOLS.values()), ()), log_level=0)
    assert not matcher.get_error()
    return matcher


@pytest.mark.parametrize(("format_", "text", "arguments"), NEAR_MISSES)
def test_a_near_miss_is_read_and_the_grammar_allows_it(format_, text, arguments):
    result = parse(format_, [text])
    ((name, written, whole),) = result[2]
    assert (result[1], name, json.loads(written), whole) == ("", "f", arguments, True)
    assert parse(format_, text) == result
    matcher = matcher_of(format_)
    assert matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    "text",
    [
        f"`{xml()}`".replace("\n", ""),
        f"``a ` {xml()}``".replace("\n", ""),
        f"Like so:\n```xml\n{xml()}\n```\n",
        "Open with <function=g>\n</function>, or <function=f> alone.",
    ],
)
def test_a_mention_is_text_and_a_call_may_follow(text):
    assert parse(XML, text + xml()) == ("", text, [("f", "{}", True)], "tool_calls")
    assert parse(XML, f"<think>{text}.</think>")[:3] == (f"{text}.", "", [])


def test_a_stray_backtick_hides_no_call():
    assert parse(XML, f"It`s ``` so.\n{xml()}")[2] == [("f", "{}", True)]


def test_a_call_of_a_withheld_tool_ends_the_turn_and_shows_nothing():
    for tools in ({}, {"g": Tool("g")}):
        for call in (xml(zip=1), xml().removeprefix("<tool_call>\n")):
            assert parse(XML, f"Well.{call}", tools=tools, withheld=frozenset("f")) == ("", "Well.", [], "end_of_turn")


EVERY_FORMAT = pytest.mark.parametrize(
    "format_", [replace(each, thoughts=each.thoughts or THINK) for each in FORMATS], ids=lambda each: each.name
)
CALLS = [
    {"name": "f", "arguments": {"zip": 'é"\n', "days": 2, "other": {"a": [1, True]}}},
    {"name": "f", "arguments": {}},
]


def fragments_of(format_):
    calls, thoughts = format_.calls.write(CALLS), format_.thoughts
    tags = [*thoughts.openers, *thoughts.closers, format_.answer, *format_.skipped, *format_.enders]
    whole = [layout(tag).write(word="final", name="f", recipient="f") for tag in tags]
    pieces = re.split(r"(?<=[>\]{,\n])", calls)
    cuts = [calls[:end] for end in range(7, len(calls), 23)]
    return [calls, *whole, *pieces, *cuts, *'{}[],"\\ \n<>a1`', "```", " to=", "\\u12"]


def check_chunking(format_, chance):
    text = "".join(chance.choices(fragments_of(format_), k=chance.randrange(10)))
    for _ in range(chance.randrange(4)):  # slips of a few characters
        place = chance.randrange(len(text) + 1)
        text = (
            text[:place]
            + chance.choice(["", "\n", " " * 70, '"', "\\", "<", "\0", "😀"])
            + text[place + chance.randrange(4) :]
        )
    options = {name: chance.random() < 0.2 for name in ("one_call", "constrained", "forced_call", "continues_answer")}
    options |= {"cause": FinishReason.MAX_TOKENS} if chance.random() < 0.3 else {}
    options |= chance.choice([{}, {}, {}, {"tools": {}}, {"tools": {}, "withheld": frozenset("f")}])
    options["opening"] = chance.choice(["", layout(format_.thoughts.openers[0]).write()])
    cuts = sorted(chance.choices(range(len(text) + 1), k=5))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    result = parse(format_, [text], **options)
    assert parse(format_, pieces, **options) == parse(format_, text, **options) == result, (text, options)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments, whole in result[2] if whole), text


@EVERY_FORMAT
def test_any_chunking_gives_the_same_result(format_):
    for seed in range(40):
        check_chunking(format_, random.Random(seed))


def check_grammar_walk(format_, matcher, chance):
    """Returns whether the walk came to a whole call. Where values are raw, markup in one can leave it in doubt."""
    fragments, text = (
        fragments_of(format_),
        format_.calls.write([{"name": "NAME", "arguments": {}}]).rpartition("NAME")[0].replace("NAME", "f"),
    )
    assert matcher.consume_tokens(list(text.encode()))
    data = text.encode()
    while not matcher.is_accepting() and len(data) < 3000:
        wish = chance.choice(fragments).encode()
        step = wish[: matcher.validate_tokens(list(wish))]
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        step = step or bytes([chance.choice(allowed)])
        assert matcher.consume_tokens(list(step))
        data += step
    calls = parse(format_, [data.decode(errors="replace")])[2]
    if matcher.is_accepting():
        assert calls[0][0] == "f" and (calls[0][2] or format_.calls.arguments.raw_endings), data
    return matcher.is_accepting() and calls[0][2]


@EVERY_FORMAT
def test_whatever_the_grammar_allows_is_a_call_that_can_be_read(format_):
    matcher = matcher_of(format_)
    walks = (check_grammar_walk(format_, matcher.deep_copy(), random.Random(seed)) for seed in range(200))
    assert sum(islice(walks, 10)) or any(walks)


TEXTS = st.text(st.characters(codec="utf-8"), max_size=12)
VALUES = st.recursive(
    st.integers() | st.booleans(),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
    max_leaves=5,
)


@EVERY_FORMAT
@settings(max_examples=15)
@given(st.fixed_dictionaries({"zip": TEXTS, "days": st.integers(), "hot": st.booleans(), "other": VALUES}), TEXTS)
def test_what_a_format_writes_it_reads(format_, arguments, noise):
    _, text, calls, reason = parse(format_, [format_.calls.write([{"name": "f", "arguments": arguments}] * 2)])
    assert (text, [json.loads(call[1]) for call in calls], reason) == ("", [arguments] * 2, "tool_calls")
    assert parse(format_, [noise]) == parse(format_, noise)


@EVERY_FORMAT
def test_a_call_of_a_withheld_tool_never_leaves_an_empty_answer_that_looks_whole(format_):
    call, options = format_.calls.write(CALLS[:1]), {"tools": {}, "withheld": frozenset("f")}
    parser = ReplyParser(Expectation(format_, **options))
    assert not parser.feed(call) and not parser.turn_over
    assert parse(format_, [call, parser.interjection, "Oslo."], **options) == ("", "Oslo.", [], "end_of_turn")
    assert parse(format_, [call, parser.interjection, call], **options) == ("", "", [], "broken_call")


@EVERY_FORMAT
@pytest.mark.parametrize("options", [{}, {"tools": {}, "withheld": frozenset("f")}], ids=["auto", "none"])
def test_a_reply_that_ends_where_a_call_opens_is_not_an_empty_answer_that_looks_whole(format_, options):
    call = format_.calls.write([{"name": "NAME", "arguments": {}}])
    for text in (layout(format_.calls.opener).write(recipient="f"), call.rpartition("NAME")[0].replace("NAME", "f")):
        _, answer, calls, reason = parse(format_, text, **options)
        assert not calls and (answer == text or reason == "broken_call"), text
    assert parse(format_, [format_.turn_start], **options) == ("", "", [], "end_of_turn")
