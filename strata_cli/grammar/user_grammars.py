"""A client's own grammar, regular expression or list of choices, as a checked grammar in llguidance's Lark dialect."""

import json
import re
from collections.abc import Sequence
from itertools import accumulate

from strata_cli.base.errors import RequestError
from strata_cli.grammar.checks import MAX_PATTERN_LENGTH, is_too_deep, problem_of

MAX_GRAMMAR_LENGTH = 100_000
MAX_GRAMMAR_DEPTH = 200

# llguidance reads ahead for as long as only one byte can follow. In `/a+/ /a+/` that is for ever, and takes all memory.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
# A literal's end is optional here, or text that never closes one would take quadratic time.
_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/?|<[^<>\s]+>')
_RULE_HEAD = re.compile(r"^[ \t]*[!?]*([\w-]++)[^:\n]*:", re.MULTILINE)
_NAME = re.compile(r"[\w-]+")
_BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_GBNF_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#[^\n]*', re.DOTALL)


def _refusal(field: str, reason: str) -> RequestError:
    return RequestError(f"{field} can't be enforced: {reason.rstrip('.')}. Correct or simplify it.")


def _check_length(text: str, field: str, limit: int = MAX_GRAMMAR_LENGTH) -> None:
    if len(text) > limit:
        raise _refusal(field, f"it is longer than the limit of {limit:,} characters")


def _check_depth(bare: str, field: str) -> None:
    pieces = _RULE_HEAD.split(bare)
    bodies = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    heights = {
        name: 1 + max(accumulate((_BRACKETS.get(c, 0) for c in body), initial=0)) for name, body in bodies.items()
    }
    links = {name: bodies.keys() & _NAME.findall(body) for name, body in bodies.items()}
    if is_too_deep("", heights | {"": 0}, links | {"": set(bodies)}, MAX_GRAMMAR_DEPTH):
        raise _refusal(field, f"its rules nest deeper than the limit of {MAX_GRAMMAR_DEPTH} levels")


def _checked(lark: str, field: str) -> str:
    bare = _LITERAL_OR_COMMENT.sub(" ", lark)
    # What these directives hold would escape the limits on depth and size.
    if directive := re.search(r"%(json|lark)", bare):
        raise _refusal(field, f"{directive[0]} isn't supported inside a grammar")
    _check_depth(bare, field)
    lark += _NO_FORCING
    if problem := problem_of(lark):
        raise _refusal(field, problem)
    return lark


def _unescaped(match: re.Match[str]) -> str:
    """The converter drops the leading zeros of \\u and \\U, which Lark then can't read."""
    if not (digits := match[1] or match[2]):
        return match[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _lark_of_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    # Comments go first, since one may hold anything.
    text = _GBNF_LITERAL_OR_COMMENT.sub(lambda match: "" if match[0][0] == "#" else match[0], text)
    lark = gbnf_to_lark(_GBNF_ESCAPE.sub(_unescaped, text)).removeprefix("%llguidance {}\n\n")
    lark = _LITERAL_OR_COMMENT.sub(lambda match: "/(?s:.)/" if match[0] == "/./" else match[0], lark)
    lowercase = re.findall(r"\b_*[a-z]\w*", _LITERAL_OR_COMMENT.sub(" ", lark))
    # Lark's lexer is greedy and GBNF has none. A grammar with no recursion keeps its exact meaning as one lexeme.
    return "start: WHOLE-\n" + re.sub("(?m)^start:", "WHOLE-:", lark) if lowercase == ["start"] else lark


def from_grammar(text: str, field: str) -> str:
    """`text` is in llama.cpp's GBNF, or in Lark."""
    from llguidance.gbnf_to_lark import is_lark_syntax

    _check_length(text, field)
    if is_lark_syntax(re.sub(r"\n\s+", "\n", text)):
        return _checked(text, field)
    if text.count("::=") > 2000:  # the converter's time grows with the square
        raise _refusal(field, "it has more than the limit of 2,000 rules")
    try:
        lark = _lark_of_gbnf(text)
    except RecursionError:
        raise _refusal(field, "its brackets nest too deep") from None
    except Exception as error:  # the converter raises nothing narrower
        raise _refusal(field, f"it is not valid GBNF: {str(error)[:200]}") from None
    return _checked(lark, field)


def from_regex(pattern: str, field: str) -> str:
    from llguidance import regex_to_lark

    _check_length(pattern, field, MAX_PATTERN_LENGTH)
    return _checked(f"start: /{regex_to_lark(pattern)}/", field)


def from_choices(choices: Sequence[str], field: str) -> str:
    lark = "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    _check_length(lark, field)
    return _checked(lark.replace("\x7f", "\\u007f"), field)
