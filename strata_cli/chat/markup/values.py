"""Reads a value in JSON or a notation near it, such as Python's or Gemma's, and passes it on as valid JSON."""

import json
import math
import re

from strata_cli.base.json_values import MAX_NESTING
from strata_cli.chat.markup.layout import escape, exactly
from strata_cli.chat.markup.rules import Rules, either, pattern
from strata_cli.chat.markup.scanner import Scanner, Sink, Step

RAW_QUOTE = '<|"|>'  # Gemma's. Nothing is escaped between two of them.
SPACE = r"[ \t\r\n]{0,40}"  # bounded, or a model with nothing to say could fill its cap with it

_AFTER_A_VALUE = ",}])"
AFTER_A_VALUE = f"{SPACE}[{escape(_AFTER_A_VALUE)}]"  # as a regular expression

_SPACES = re.compile(SPACE)
_QUOTES = {exactly(quote): quote for quote in ('"', "'", RAW_QUOTE)}
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_SHORT_NUMBER = r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]{1,99})?(?:[eE][+-]?[0-9]{1,3})?"
_SCALAR = re.compile(r"[\w.+-]{0,4096}")
_BARE_KEY = re.compile(r"""[^:={}\[\](),"'<\n]{0,256}""")
_HEX = re.compile(r"[0-9A-Fa-f]{0,4}")


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_key(key: str) -> str:
    """Bare if it is a plain word, and otherwise in quotes."""
    return key if re.fullmatch(r"[\w$.-]{1,256}", key) else dump(key)


def inside_string(emit: Sink) -> Sink:
    return lambda text: emit(dump(text)[1:-1])


def _accept(scanner: Scanner, *characters: str) -> Step[bool]:
    yield from scanner.skip_spaces()
    return scanner.pending[:1] in characters and bool(scanner.take(1))


def _read_escape(scanner: Scanner) -> Step[str]:
    """A backslash that begins no escape, as in a path or a regular expression, stands for itself."""
    character = yield from scanner.peek()
    if character == "'":
        return scanner.take(1)
    if character == "u":
        scanner.take(1)
        digits = yield from scanner.run(_HEX)
        return f"\\u{digits}" if len(digits) == 4 else f"\\\\u{digits}"
    return "\\" + scanner.take(1) if character and character in '"\\/bfnrt' else "\\\\"


def _read_raw_string(scanner: Scanner, emit: Sink) -> Step[bool]:
    """A quote ends it only before something that can follow a value. Any other is part of it."""
    emit('"')
    while found := (yield from scanner.until([exactly(RAW_QUOTE)], inside_string(emit))):
        quote = scanner.take(found.size) + (yield from scanner.run(_SPACES))
        if (yield from scanner.peek()) in ("", *_AFTER_A_VALUE):
            emit('"')
            return True
        inside_string(emit)(quote)
    return False


def _read_string(scanner: Scanner, emit: Sink, quote: str) -> Step[bool]:
    marks = [exactly(quote)] if quote == RAW_QUOTE else [exactly(quote), exactly("\\")]
    emit('"')
    while found := (yield from scanner.until(marks, inside_string(emit))):
        if scanner.take(found.size) == quote:
            emit('"')
            return True
        emit((yield from _read_escape(scanner)))
    return False


def _read_key(scanner: Scanner) -> Step[str | None]:
    """Reads a key and the `:` or `=` after it. Returns the key as JSON text."""
    pieces: list[str] = []
    if quote := (yield from scanner.match(*_QUOTES)):
        yield from _read_string(scanner, pieces.append, _QUOTES[quote.layout])
    elif bare := (yield from scanner.run(_BARE_KEY)).strip():
        pieces.append(dump(bare))
    return "".join(pieces) if pieces and (yield from _accept(scanner, ":", "=")) else None


def read_container(scanner: Scanner, emit: Sink, closer: str, depth: int = 1) -> Step[bool]:
    """The rest of an array, if `closer` is a square bracket, or else of an object. A last comma is dropped."""
    separator = ""
    emit("[" if closer == "]" else "{")
    while not (yield from _accept(scanner, closer)):
        key = "" if closer == "]" else (yield from _read_key(scanner))
        if key is None:
            return False
        emit(separator + (key and f"{key}: "))
        if not (yield from read_value(scanner, emit, depth)):
            return False
        if not (yield from _accept(scanner, ",")) and not scanner.pending.startswith(closer):
            return False
        separator = ", "
    emit("]" if closer == "]" else "}")
    return True


def read_value(scanner: Scanner, emit: Sink, depth: int = 0) -> Step[bool]:
    """Returns whether the value is whole."""
    for opener, closer in ("{}", "[]"):
        if (yield from _accept(scanner, opener)):
            return depth < MAX_NESTING and (yield from read_container(scanner, emit, closer, depth + 1))
    if quote := (yield from scanner.match(*_QUOTES)):
        if _QUOTES[quote.layout] == RAW_QUOTE:
            return (yield from _read_raw_string(scanner, emit))
        return (yield from _read_string(scanner, emit, _QUOTES[quote.layout]))
    word = yield from scanner.run(_SCALAR)
    if is_number := bool(_NUMBER.fullmatch(word)):
        emit(word if math.isfinite(float(word)) else dump(word))  # or a client would read it as infinity
    emit(_WORDS.get(word, ""))
    return is_number or word in _WORDS


def as_json(text: str) -> str | None:
    """None unless the text is one value and no more."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text.rstrip())
    scanner.has_ended = True
    try:
        next(read_value(scanner, pieces.append))
    except StopIteration as end:
        if end.value and scanner.closed and not scanner.pending:
            return "".join(pieces)
    return None


def sign(character: str) -> str:
    return pattern(SPACE + escape(character))


def loose_members(rules: Rules) -> str:
    """A rule for what read_container takes between an object's brackets."""
    quoted = [pattern(rf"{SPACE}{quote}(?:[^{quote}\\]|\\(?s:.))*{quote}") for quote in "\"'"]
    raw = f"{sign(RAW_QUOTE)} {rules.text_until(escape(RAW_QUOTE))}"
    key, string = (
        either([*quoted, raw]),
        either([*quoted, f"{raw} {rules.more_text(escape(RAW_QUOTE), AFTER_A_VALUE)}"]),
    )
    bare = pattern(SPACE + r"""[^:={}\[\](),"'<\s][^:={}\[\](),"'<\n]{0,255}[:=]""")
    scalar, comma = pattern(f"{SPACE}(?:{'|'.join([_SHORT_NUMBER, *_WORDS])})"), sign(",")
    array = f"{sign('[')} (value ({comma} value)* {comma}?)? {sign(']')}"
    rules.define("value", f"{string} | {scalar} | {array} | {sign('{')} members {sign('}')}")
    rules.define("member", f"({key} {pattern(SPACE + '[:=]')} | {bare}) value")
    rules.define("members", f"(member ({comma} member)* {comma}?)?")
    return "members"


def loose_value(rules: Rules) -> str:
    loose_members(rules)
    return "value"
