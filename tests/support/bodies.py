"""Hypothesis strategies for what clients send."""

from hypothesis import strategies as st

WORDS = ["", "a", "b", "string", "object", "integer", "array", "null", "(?!a)", "^a+$", "uuid", "\ud83d", "é"]
NUMBERS = [0, 1, -1, 2, 0.5, 2**31, 2**63, 10**30, 1e308]
SCALARS = st.sampled_from([None, True, False, *WORDS, *NUMBERS])
JUNK = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)


def _schemas(inner):
    named, several = st.dictionaries(st.sampled_from("ab"), inner), st.lists(inner, max_size=3)
    keywords = {
        **dict.fromkeys(("properties", "$defs", "patternProperties"), named),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        **dict.fromkeys(("type", "pattern", "format", "$id", "$schema"), st.sampled_from(WORDS)),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maximum", "multipleOf"), st.sampled_from(NUMBERS)),
        **dict.fromkeys(("enum", "required"), st.lists(SCALARS, max_size=3)),
        **dict.fromkeys(("const", "default"), JUNK),
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#a", "a"]),
    }
    entries = st.one_of(*(st.tuples(st.just(keyword), values) for keyword, values in keywords.items()))
    return st.lists(entries | st.tuples(st.sampled_from(list(keywords)), JUNK), max_size=4).map(dict)


SCHEMAS = st.recursive(st.sampled_from([{}, {"type": "string"}, {"$ref": "#"}]), _schemas, max_leaves=12)
