import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from strata_cli.base.errors import RequestError
from strata_cli.grammar.checks import is_too_deep
from strata_cli.grammar.schema_rules import json_rule
from strata_cli.grammar.schemas import alternatives, properties_of, types_of
from strata_cli.grammar.user_grammars import from_choices, from_grammar, from_regex
from tests.support.bodies import SCHEMAS

BYTES = LLTokenizer("byte")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def accepts(lark, text):
    """Nested, as the prompter has it."""
    matcher = LLMatcher(BYTES, f"start: %lark {{\n{lark}\n}}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def fits(schema, value, *, strict, root=None):
    rule = json_rule(schema, "It", strict=strict, root=root)
    return accepts(f"start: {rule}", json.dumps(value, separators=(",", ":")))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def chain(length, link, last=STRING):
    return record(a=ref(0), n=INTEGER) | {
        "$defs": {str(n): link(ref(n + 1)) for n in range(length)} | {str(length): last}
    }


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        (ref("name"), {"string"}),
        ({"$ref": "#/properties/a~1b/anyOf/1"}, {"integer"}),
        ({"$ref": "#tag"}, {"boolean"}),
        ({"allOf": [{"description": "x"}, ref("name")]}, {"string"}),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, {"integer"}),
        ({"oneOf": [ref("name"), {"enum": [1, None]}]}, {"string", "integer", "null"}),
        ({"anyOf": [{"const": f"v{n}"} for n in range(500)]}, {"string"}),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"format": "uri"}]}, {"string"}),
        (ref("loop"), {"null"}),
        ({"anyOf": [STRING, {}]}, set()),
        (ref("missing"), set()),
    ],
)
def test_types_are_found_through_references_and_unions(schema, types):
    definitions = {"name": STRING, "loop": {"anyOf": [ref("loop"), {"type": "null"}]}}
    definitions["flag"] = {"$anchor": "tag", "type": "boolean"}
    assert types_of(schema, {"$defs": definitions, "properties": {"a/b": {"anyOf": [STRING, INTEGER]}}}) == types


def test_a_union_at_the_root_gives_every_branchs_properties():
    root = {"properties": {"id": STRING}, "required": ["id"], "oneOf": [ref("a"), record(key=INTEGER)]}
    root["$defs"] = {"a": {"allOf": [record(key=STRING), {"properties": {"extra": INTEGER}}]}}
    types = {name: types_of(schema, root) for name, schema in properties_of(root).items()}
    assert types == {"id": {"string"}, "key": {"string", "integer"}, "extra": {"integer"}}
    assert [each["required"] for each in alternatives(root, root)] == [["id", "key"]] * 2


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (chain(1000, lambda inner: record(a=inner)), "128 levels"),
        (chain(3000, lambda inner: inner), "128 levels"),
        (chain(1000, lambda inner: {"anyOf": [inner, ref(0)]}, ref(0)), "128 levels"),
        (chain(30, lambda inner: record(a=inner | STRING, b=inner | STRING)), "50,000 parts"),
        (chain(30, lambda inner: {"allOf": [inner, inner]}), "50,000 parts"),
        (record(a=record(**{f"p{n}": STRING for n in range(5000)}), n=INTEGER), "400 properties"),
        (record(a={"patternProperties": {f"^a{n}$": {} for n in range(1000)}}, n=INTEGER), "16 patternProperties"),
        (record(a=STRING | {"pattern": "^(?!-)[a-z]+$"}, n=INTEGER), "looks ahead"),
        (record(a=STRING | {"format": "colour"}, n=INTEGER), "colour"),
        (record(a={"multipleOf": 2**31}, n=INTEGER), "multipleOf"),
        (record(a={"allOf": [{"multipleOf": 997}, {"multipleOf": 0.991}]}, n=INTEGER), "multipleOf"),
        (record(a={"not": INTEGER}, n=INTEGER), "not isn't"),
        (record(a={"oneOf": [STRING, {"minLength": 1}]}, n=INTEGER), "oneOf"),
        (record(a={"$ref": "other.json"}, n=INTEGER), "names nothing"),
        (record(a={"type": "str", "required": True}, n=INTEGER), "no JSON type"),
        (record(a=STRING | {"maxLength": 2**53}, n=INTEGER), "can't be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_relaxed_with_its_types_kept(schema, words):
    with pytest.raises(RequestError, match=words):
        json_rule(schema, "It", strict=True)
    first = {} if types_of(schema["properties"]["a"], schema) == {"object"} or "16" in words else "x"
    assert fits(schema, {"a": first, "n": 1}, strict=False)
    assert not fits(schema, {"a": first, "n": "1"}, strict=False)


def test_relaxing_leaves_out_only_the_pattern_that_it_must():
    schema = record(a=STRING | {"pattern": "^(?!-)"}, b=STRING | {"pattern": "^[0-9]+$"})
    assert [fits(schema, {"a": "-", "b": b}, strict=False) for b in ("12", "x")] == [True, False]


def test_recursive_tagged_unions_are_enforced_and_a_schema_cannot_set_the_grammars_options():
    node = {"oneOf": [ref("leaf"), ref("pair")]}
    root = record(tree=node) | {"x-guidance": {"lenient": True, "item_separator": "!"}}
    root["$defs"] = {"leaf": record(kind={"const": "leaf"}), "pair": record(kind={"enum": ["pair"]}, left=node)}
    tree = {"kind": "pair", "left": {"kind": "leaf"}}
    assert fits(root, {"tree": tree}, strict=True) and fits(node, tree, strict=True, root=root)
    assert not fits(root, {"tree": {"kind": "pair"}}, strict=True)


@settings(max_examples=150)
@given(SCHEMAS)
def test_any_schema_is_read_and_only_a_strict_one_is_ever_refused(schema):
    assert not any({"$ref", "allOf", "anyOf", "oneOf"} & each.keys() for each in alternatives(schema, schema))
    for inner in (schema, *properties_of(schema).values()):
        assert not LLMatcher.validate_grammar("start: " + json_rule(inner, "It", strict=False, root=schema))


@given(st.lists(st.sets(st.sampled_from("01234")), min_size=5, max_size=5))
def test_depth_is_at_least_that_of_the_longest_walk(targets):
    links = dict(zip("01234", targets, strict=True))

    def longest(path):
        return max((longest(path + other) for other in links[path[-1]] if other not in path), default=len(path))

    heights = dict.fromkeys(links, 1)
    assert is_too_deep("0", heights, links, longest("0") - 1) and not is_too_deep("0", heights, links, 5)


@pytest.mark.parametrize(
    ("make", "source", "good", "bad"),
    [
        (from_grammar, 'root ::= ("a" | "b") "-" digit{2} # "two\ndigit ::= [0-9]', "b-07", "b-7"),
        (from_grammar, 'root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        (from_grammar, r'root ::= "\u00e9\U0001F600" [\u0041-\u005a] . "/./"', "é😀Q\n/./", "é😀q\n/./"),
        (from_grammar, 'root ::= "(" root ")" | "x"', "((x))", "((x)"),
        (from_grammar, '%import common.INT\nstart: "n=" INT', "n=12", "n=x"),
        (from_regex, r"^\d+/[a-c]$", "12/b", "12/d"),
        (from_choices, ["yes", 'no "é"\n'], 'no "é"\n', "no"),
    ],
)
def test_a_clients_grammar_keeps_its_meaning(make, source, good, bad):
    lark = make(source, "grammar")
    assert accepts(lark, good) and not accepts(lark, bad)


@pytest.mark.parametrize(
    ("make", "source", "words"),
    [
        (from_grammar, "root ::= (", "not valid GBNF"),
        (from_grammar, "root ::= other", "'other' not found"),
        (from_grammar, "root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "nest too deep"),
        (
            from_grammar,
            "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(300)) + 'r300 ::= "a"\nroot ::= r0',
            "200 levels",
        ),
        (from_grammar, "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(5000)), "200 levels"),
        (from_grammar, 'start: %json {"$ref": "#"}', "%json"),
        (from_grammar, '"\\' * 50_000, "not valid GBNF"),
        (from_grammar, " " * 100_001, "100,000 characters"),
        (from_regex, "(?!a)b", "look-around"),
        (from_regex, "a?" * 3000, "4,096 characters"),
        (from_regex, "a?b?" * 1000, "too many expressions"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_deep_or_explosive_grammar_is_refused_by_name(make, source, words):
    with pytest.raises(RequestError, match=f"^guided can't be enforced.*{words}"):
        make(source, "guided")


@pytest.mark.parametrize("source", ["start: /a+/ /a+/", '%llguidance {"no_forcing": false}\nstart: "a"{2000000000}'])
def test_a_grammar_that_forces_bytes_without_end_is_followed_one_token_at_a_time(source):
    matcher = LLMatcher(BYTES, f"start: %lark {{\n{from_grammar(source, 'grammar')}\n}}", log_level=0)
    assert matcher.consume_token(97) and any(matcher.compute_bitmask()) and matcher.compute_ff_tokens() == []


GRAMMAR_WORDS = [
    *(
        '"a"',
        '"\\u00e9"',
        '"\\UFFFFFFFF"',
        '"\\ud83d"',
        '""',
        "[a-z]",
        "[^\\n]",
        "[",
        '"',
        "\\",
        ".",
        "/a+/",
        "/",
        "#",
        "\x7f",
    ),
    *("root", "b", "B", "start", "(", ")", "|", "*", "+", "?", "{2}", "{0,9999}", "{4294967296}", "&", "~", "<[1]>"),
    *("\nb ::= ", "\nb: ", "\nB: ", "\n%ignore ", "\n", "\r\n"),
]


@settings(max_examples=100)
@given(st.sampled_from(["root ::= ", "start: ", ""]), st.lists(st.sampled_from(GRAMMAR_WORDS), max_size=7))
def test_any_grammar_is_refused_or_compiles_when_nested(head, words):
    with suppress(RequestError):
        lark = from_grammar(head + " ".join(words), "grammar") if head else from_regex("".join(words), "regex")
        assert not LLMatcher.validate_grammar(f"start: %lark {{\n{lark}\n}}")
