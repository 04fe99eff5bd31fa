"""The grammars of every way to write arguments, under the schemas that clients really send and ones they shouldn't."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from llguidance import LLMatcher, LLTokenizer

from strata_cli.base.errors import RequestError
from strata_cli.base.text import encodable_json
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.conversation import Message, Tool, Turn
from strata_cli.chat.formats.deepseek import DSML
from strata_cli.chat.formats.gemma import GEMMA
from strata_cli.chat.formats.hermes import HERMES
from strata_cli.chat.formats.lfm import LFM
from strata_cli.chat.formats.minimax_m3 import MINIMAX_3
from strata_cli.chat.formats.qwen_xml import QWEN_XML
from strata_cli.chat.markup.grammars import call_grammar, reply_grammar
from strata_cli.chat.markup.parser import Expectation, ReplyParser
from strata_cli.chat.markup.rules import MAX_GRAMMAR_SIZE
from strata_cli.chat.prompt.plain_schemas import plain_schema
from tests.support.bodies import SCHEMAS

NOTATIONS = [HERMES, QWEN_XML, DSML[0], GEMMA, MINIMAX_3, LFM]
EVERY_NOTATION = pytest.mark.parametrize("format_", NOTATIONS, ids=lambda format_: format_.name)


def forced(format_, *tools):
    turn = Turn(messages=[Message("user", ["Go."])], tools=tools, tool_choice="required", parallel_calls=False)
    return reply_grammar(format_, turn, after_thinking=False)


def allows(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def written(format_, arguments):
    return format_.calls.write([{"name": "f", "arguments": arguments}])


def read(format_, tool, text):
    parser = ReplyParser(Expectation(replace(format_, thoughts=None), {"f": tool}))
    (call,) = CollectedReply().add([*parser.feed(text), *parser.finish()]).calls
    assert call.whole, text
    return json.loads(call.arguments)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


CODE = {"type": "string", "pattern": "^[0-9]{4}$"}
UNION = {"oneOf": [closed(by={"const": "code"}, code=CODE), closed(by={"const": "row"}, code={"type": "integer"})]}
TREE = closed(a={"$ref": "#/$defs/Tree"}) | {
    "$defs": {"Tree": closed(kids={"type": "array", "items": {"$ref": "#/$defs/Tree"}}, leaf={"type": "string"})}
}
CASES = [
    (closed(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": {"type": "string"}}}, {"a": "4711"}, {}),
    (closed(a={"allOf": [{"type": "integer"}, {"maximum": 5}]}), {"a": 5}, {"a": 6}),
    (closed(a={"anyOf": [{"enum": ["1", "2"]}, {"type": "null"}]}), {"a": "1"}, {"a": "3"}),
    (closed(a={"anyOf": [{"enum": ["1", "2"]}, {"type": "null"}]}), {"a": None}, {"b": None}),
    (closed(a={"type": "string", "pattern": "^x/[0-9]+$"}), {"a": "x/12"}, {"a": "x/y"}),
    (closed(a={"type": "array", "items": CODE, "minItems": 1, "maxItems": 2}), {"a": ["0123"]}, {"a": ["0123"] * 3}),
    (closed(a={"type": "object"}, b={}), {"a": {"x": ["y"]}, "b": {"z": 1}}, {"a": "x", "b": 1}),
    (UNION, {"by": "row", "code": 9}, {"by": "code", "code": "9"}),
    (TREE, {"a": {"kids": [{"kids": [], "leaf": "7"}], "leaf": "true"}}, {"a": {"leaf": "7"}}),
]


@EVERY_NOTATION
@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_a_schema_is_enforced_and_arguments_keep_their_types(format_, schema, good, bad):
    tool = Tool("f", parameters=schema)
    for grammar in (forced(format_, tool), call_grammar(format_.calls, [tool], [replace(tool, strict=True)])):
        assert allows(grammar, written(format_, good)) and not allows(grammar, written(format_, bad))
    assert json.dumps(read(format_, tool, written(format_, good))) == json.dumps(good)


@EVERY_NOTATION
def test_only_a_strict_tool_that_is_forced_is_refused_for_what_cannot_be_enforced(format_):
    tool = Tool("f", parameters=closed(a={"type": "string", "pattern": "^(?!-).+$"}))
    strict, text = replace(tool, strict=True), written(format_, {"a": "b"})
    assert allows(forced(format_, tool), text) and allows(call_grammar(format_.calls, [strict], [strict]), text)
    with pytest.raises(RequestError, match="can't be enforced"):
        forced(format_, strict)


def test_schemas_too_large_to_enforce_leave_a_call_to_a_real_name():
    tool = Tool("f", parameters=closed(**{f"key{n}": {"const": "x" * 4000} for n in range(300)}))
    grammar = forced(QWEN_XML, tool)
    assert len(grammar) < MAX_GRAMMAR_SIZE and allows(grammar, written(QWEN_XML, {"any": 1}))
    with pytest.raises(RequestError, match="can't be enforced"):
        forced(QWEN_XML, replace(tool, strict=True))


@EVERY_NOTATION
def test_very_many_tools_or_properties_are_not_refused(format_):
    wide = Tool("f", parameters={"properties": {f"key{n}": {"type": "string"} for n in range(2500)}})
    assert allows(forced(format_, wide, *(Tool(f"g{n}") for n in range(2500))), written(format_, {"key9": "x"}))


def check_schema(format_, schema, chance):
    tool = Tool("f", parameters=encodable_json(schema))
    assert plain_schema(tool.parameters)["type"] == "object"
    matcher, data = LLMatcher(LLTokenizer("byte"), forced(format_, tool), log_level=0), b""
    assert not matcher.is_error()
    after_a_string = written(format_, {"a": "§"}).partition("§")[2]
    endings = [text.encode() for text in ('"', "}", "]", ")", after_a_string, after_a_string.partition(">")[2])]
    while not matcher.is_stopped() and len(data) < 400:
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        allowed = [byte for byte in allowed if byte < 128] or allowed
        ending = chance.choice(endings)
        step = ending[: matcher.validate_tokens(list(ending))] or bytes(chance.sample(allowed, min(len(allowed), 1)))
        if not step or not matcher.consume_tokens(list(step)):
            break  # the schema allows no value here
        data += step
    parser = ReplyParser(Expectation(replace(format_, thoughts=None), {"f": tool}, forced_call=True, constrained=True))
    calls = CollectedReply().add([*parser.feed(data.decode(errors="replace")), *parser.finish()]).calls
    assert [call.name for call in calls[:1]] in ([], ["f"]), data
    if matcher.is_accepting() and calls[0].whole:
        assert isinstance(json.loads(calls[0].arguments), dict), data
    elif matcher.is_accepting():  # only markup inside a raw value can leave a call in doubt
        assert format_.calls.arguments.raw_endings and parser.call_is_broken, data
    return bool(calls) and calls[0].whole


@EVERY_NOTATION
@pytest.mark.parametrize("schema", [case[0] for case in CASES])
def test_a_walk_through_a_forced_grammar_ends_in_a_whole_call(format_, schema):
    assert any(check_schema(format_, schema, random.Random(seed)) for seed in range(20))


@EVERY_NOTATION
@settings(max_examples=40)
@example({"oneOf": [{"$ref": "#"}, {}], "type": "no type"})
@given(SCHEMAS)
@pytest.mark.slow
def test_a_tool_that_is_not_strict_is_never_refused_and_its_calls_can_be_read(format_, schema):
    check_schema(format_, schema, random.Random(0))
    check_schema(format_, closed(a=schema), random.Random(0))
