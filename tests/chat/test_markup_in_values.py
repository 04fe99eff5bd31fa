"""Values that hold their format's own markup, and the cost of long ones."""

import json
import random
import re
import sys
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLTokenizer

from strata_cli.base.json_values import NOT_JSON, parse_json
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.conversation import Tool
from strata_cli.chat.formats.detection import FORMATS
from strata_cli.chat.formats.gemma import GEMMA
from strata_cli.chat.formats.hermes import HERMES
from strata_cli.chat.formats.qwen_xml import QWEN_XML
from strata_cli.chat.markup.grammars import call_grammar
from strata_cli.chat.markup.parser import Expectation, ReplyParser
from strata_cli.chat.markup.scanner import Scanner
from strata_cli.chat.markup.values import RAW_QUOTE
from strata_cli.engine.output.processor import OutputProcessor
from strata_cli.engine.types.events import FinishReason

STRING = {"type": "string"}
EVERY_FORMAT = pytest.mark.parametrize("format_", FORMATS, ids=lambda each: each.name)
STRICT_OR_NOT = pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])


def tool_of(*, strict=False, **properties):
    return Tool("f", parameters={"properties": properties, "required": list(properties)}, strict=strict)


WRITE = tool_of(body=STRING, path=STRING)


def written(format_, *arguments):
    """As a model writes them. Strata's own writer would put a string that holds Gemma's quote in JSON."""
    text = json.dumps([{"name": "f", "arguments": each} for each in arguments])
    if format_ is GEMMA:
        return format_.calls.write(json.loads(text.replace(json.dumps(RAW_QUOTE)[1:-1], "¤"))).replace("¤", RAW_QUOTE)
    return format_.calls.write(json.loads(text))


def parse(format_, pieces, tool=WRITE, cause=FinishReason.END_OF_TURN, **expected):
    """The arguments of each call that is whole, and why the reply ended."""
    processor, reply = OutputProcessor((), ReplyParser(Expectation(format_, {"f": tool}, **expected))), CollectedReply()
    for piece in pieces:
        if not processor.is_over:
            reply.add(processor.feed(piece.encode()))
    events, reason, _ = processor.finish(cause)
    calls = reply.add(events).calls
    assert all(parse_json(call.arguments) is NOT_JSON for call in calls if not call.whole), "a client might run it"
    return [json.loads(call.arguments) for call in calls if call.whole], reason


def allows(format_, tool, text):
    grammar = call_grammar(format_.calls, [tool], [tool] if tool.strict else [])
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def markers_of(format_):
    """Each tag of a call, and each run of up to three."""
    example = written(format_, {"body": "§", "path": "§"}).replace("§", "v")
    tags = [tag for tag in re.split(r"(?<=>)|(?=\n)|(?<=[,{}v])", example) if tag]
    return [example, *("".join(tags[at : at + count]) for at in range(len(tags)) for count in (1, 2, 3))]


@EVERY_FORMAT
def test_a_call_whose_values_hold_markup_is_whole_or_is_not_reported_as_finished(format_):
    markers, chance, came_back = markers_of(format_), random.Random(1), 0
    for _ in range(150):
        arguments = {"body": "text", "path": "a.xml"}
        for key in chance.sample(sorted(arguments), chance.randint(1, 2)):
            pieces = chance.choices(markers, k=chance.randint(1, 3))
            arguments[key] = "".join(chance.choice(["", "x", "\n", " y "]) + piece for piece in [*pieces, ""])
        text = written(format_, arguments)
        calls, reason = result = parse(format_, [text])
        assert parse(format_, [text[at : at + 3] for at in range(0, len(text), 3)]) == result, text
        if calls == [arguments] and reason == "tool_calls":
            came_back += 1
        elif reason == "tool_calls":  # then the very same text is also how the format writes these calls
            assert sorted("".join(written(format_, *calls).split())) == sorted("".join(text.split())), text
        else:
            assert reason == "broken_call", text
    assert came_back > 75


@EVERY_FORMAT
@STRICT_OR_NOT
def test_a_value_may_hold_its_own_end_marker_and_the_grammar_allows_it(format_, strict):
    end = written(format_, {"body": "§"}).partition("§")[2].strip()
    marker = re.match(r'<\|close\|>\w+<\|sep\|>|<\|"\|>|.*?</[^>]*>|"', end)[0]
    tool = replace(WRITE, strict=strict)
    for value in (f"<plugin>\n  fast{marker}\n</plugin>", f"a\n{marker}\nb", f"{marker}.{marker} end"):
        for arguments in ({"body": value, "path": "pom.xml"}, {"body": "", "path": value}):
            text = written(format_, arguments)
            assert parse(format_, text, tool) == ([arguments], "tool_calls"), text
            assert allows(format_, tool, text), text


EXAMPLE = QWEN_XML.calls.write([{"name": "weather", "arguments": {"city": "Oslo", "unit": "C"}}])


@pytest.mark.parametrize(
    "value",
    [
        f"Call it so:\n{EXAMPLE}\nor so:\n{EXAMPLE}\n{EXAMPLE}",
        "Begin with\n<parameter=path>\nand a value.",
        "<parameter>fast</parameter>\n</function>",
        "</function>\n</tool_call>",
    ],
)
def test_two_files_that_describe_the_format_come_back_whole(value):
    both = [{"body": value, "path": "a.md"}, {"path": "b.md", "body": value}]
    assert parse(QWEN_XML, written(QWEN_XML, *both)) == (both, "tool_calls")


def test_a_call_inside_a_value_is_not_taken_for_its_end_when_the_reply_is_cut():
    text = written(QWEN_XML, {"path": "a.md", "body": f"{EXAMPLE} and more"}).partition(" and more")[0]
    assert parse(QWEN_XML, text, cause=FinishReason.MAX_TOKENS) == ([], "max_tokens")


RAW_FORMATS = pytest.mark.parametrize(
    "format_", [each for each in FORMATS if each.calls.arguments.raw_endings], ids=lambda each: each.name
)


@RAW_FORMATS
def test_a_forced_call_that_its_grammar_ends_at_an_example_is_not_finished(format_):
    tool, forced = tool_of(body=STRING), {"constrained": True, "forced_call": True, "one_call": True}
    text = written(format_, {"body": f"Call it so: {written(format_, {'body': 'a'})} and more"})
    assert parse(format_, text.partition(" and more")[0], tool, **forced) == ([], "broken_call")
    assert parse(format_, written(format_, {"body": "a"}), tool, **forced) == ([{"body": "a"}], "tool_calls")


def test_a_value_may_hold_several_examples_of_its_own_tool():
    example = written(QWEN_XML, {"body": "a"})
    arguments = {"body": f"So:\n{example}\nor so:\n{example}\nand more"}
    assert parse(QWEN_XML, written(QWEN_XML, arguments), tool_of(body=STRING)) == ([arguments], "tool_calls")


@pytest.mark.parametrize("mention", ["<function=other>\n<parameter=x>", "`<tool_call><function=f><parameter=x>`"])
def test_a_mention_of_a_call_does_not_hide_that_a_value_was_cut(mention):
    text = written(QWEN_XML, {"path": "a.md", "body": f"End with\n</parameter>\n</function>\nand begin with {mention}"})
    assert parse(QWEN_XML, text) == parse(QWEN_XML, [text]) == ([], "broken_call")


def test_a_missing_end_tag_before_an_optional_value_is_ambiguous():
    tool = Tool("f", parameters={"properties": {"body": STRING, "path": STRING}})
    assert parse(QWEN_XML, written(QWEN_XML, {"body": "a\n<parameter=path>\nb"}), tool) == ([], "broken_call")


@pytest.mark.parametrize(("schema", "value"), [({"enum": ["C", "F"]}, "F"), ({"type": "array"}, ["F"])])
def test_a_steered_call_is_finished_though_an_end_tag_has_no_line_break_before_it(schema, value):
    tool, arguments = tool_of(strict=True, unit=schema, days={"type": "integer"}), {"unit": value, "days": 2}
    text = written(QWEN_XML, arguments).replace("\n</parameter>", "</parameter>")
    parser, events = ReplyParser(Expectation(QWEN_XML, {"f": tool})), []
    for character in text:
        parser.note_overruled()
        events += parser.feed(character)
    (call,) = CollectedReply().add([*events, *parser.finish()]).calls
    assert allows(QWEN_XML, tool, text) and call.whole and json.loads(call.arguments) == arguments


def test_a_strict_call_that_finishes_too_early_is_made_to_go_on():
    tool, start = replace(WRITE, strict=True), written(QWEN_XML, {"body": "a"}).removesuffix("\n</tool_call>")
    assert not allows(QWEN_XML, tool, start + "\n</tool_call>")
    text = start + "\n<parameter=path>\nb\n</parameter>\n</function>\n</tool_call>"
    assert allows(QWEN_XML, tool, text) and parse(QWEN_XML, text, tool) == ([{"body": "a", "path": "b"}], "tool_calls")


@pytest.mark.parametrize("format_", [HERMES, QWEN_XML, GEMMA], ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, ["ann", "bo"], ["ann", "ann"]),
        ({"type": "string", "pattern": "^(?!-)"}, "file", "-rf"),
        ({"type": "string", "format": "date"}, "2024-02-29", "tomorrow"),
        ({"type": "integer", "not": {"const": 0}}, 1, 0),
    ],
)
def test_a_strict_call_that_breaks_a_rule_no_grammar_holds_is_not_finished(format_, schema, good, bad):
    tool = tool_of(strict=True, a=schema)
    assert parse(format_, written(format_, {"a": good}), tool) == ([{"a": good}], "tool_calls")
    assert parse(format_, written(format_, {"a": bad}), tool) == ([], "broken_call")


EDIT = {"type": "object", "properties": {"old": STRING, "line": {"type": "integer"}}}
LONG_VALUES = {
    "string": (STRING, lambda count: 'say "hi"\n' * 3 * count),
    "markup": (STRING, lambda count: "<parameter=x>1</parameter>." * count),
    "edits": ({"type": "array", "items": EDIT}, lambda count: [{"old": 'a "b"', "line": 7}] * count),
    "numbers": ({}, lambda count: [1.5] * 4 * count),
    "object": ({"type": "object"}, lambda count: {f"key{number:04}": True for number in range(count)}),
}


def work_of(monkeypatch, format_, tool, text):
    """Calls made, and characters that were in view at each change. Every search and copy is of those."""
    work = [0, 0]

    def set_attribute(scanner, name, value):
        work[1] += len(value) if name == "pending" else 0
        vars(scanner)[name] = value

    def count_call(*_):
        work[0] += 1

    monkeypatch.setattr(Scanner, "__setattr__", set_attribute, raising=False)
    sys.setprofile(count_call)
    try:
        calls, _ = parse(format_, [text[at : at + 4] for at in range(0, len(text), 4)], tool)
    finally:
        sys.setprofile(None)
    assert calls
    return work


@EVERY_FORMAT
def test_a_call_ten_times_as_long_costs_at_most_twelve_times_the_work(format_, monkeypatch):
    for kind, (schema, value) in LONG_VALUES.items():
        texts = (written(format_, {"a": value(count)}) for count in (2, 12, 120))  # the first fills the caches
        _, short, long = (work_of(monkeypatch, format_, tool_of(a=schema), text) for text in texts)
        assert long[0] <= 12 * short[0] and long[1] <= 12 * short[1], (kind, short, long)
