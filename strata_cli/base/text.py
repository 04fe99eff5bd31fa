"""Text for people to read."""

import re
from typing import Any

# Control characters other than tab and newline, and lone surrogates, which can't be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _picture(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code == 0x0D:
        return ""
    return chr(0x2400 + code) if code < 0x20 else "\ufffd"


def printable(text: str) -> str:
    """Makes text safe for a terminal: an escape sequence is shown (as ␛[…) and not obeyed."""
    return _UNSAFE.sub(_picture, text)


def encodable(text: str) -> str:
    """Replaces the lone surrogates that JSON and command lines can carry."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def encodable_json(value: Any) -> Any:
    """The same for every string in a JSON value, keys included."""
    if isinstance(value, dict):
        return {encodable(key): encodable_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encodable_json(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e3:.0f} kB" if size >= 1e3 else f"{size:.0f} bytes"
