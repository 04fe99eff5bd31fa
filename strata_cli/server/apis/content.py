"""The parts of a message. One that can't be read becomes a placeholder, which `prepare_turn` keeps or refuses."""

import base64
import codecs
import json
import re
from collections.abc import Container
from typing import Any
from urllib.parse import unquote_to_bytes

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.files import decode_text
from strata_cli.base.pictures import Picture
from strata_cli.base.text import encodable
from strata_cli.chat.conversation import Placeholder

Part = str | Picture

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_CHARSET = re.compile(r""";\s*charset\s*=\s*["']?([^;"'\s]+)""")
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")  # Python has codecs for these too
_ENCODED_DATA = re.compile(r"(data:[^,]{0,100},)?[A-Za-z0-9+/=_-]{300,}")  # in a record of what a hosted tool did


def _from_base64(data: str) -> bytes | None:
    """In either alphabet, with or without padding, line breaks and a URL's escapes."""
    digits = data.encode()
    for escape in (b"%2B", b"%2b", b"%2F", b"%2f", b"%3D", b"%3d", b"%0A", b"%0a") if b"%" in digits else ():
        digits = digits.replace(escape, unquote_to_bytes(escape))
    digits = digits.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return None


def _split_data_url(text: str) -> tuple[str, str]:
    """The media type, and the data. Text that is no data URL is all data."""
    head, _, data = text.partition(",")
    return (head[5:].lower(), data) if head[:5].lower() == "data:" else ("", text)


def picture_part(source: str) -> Part:
    """`source` is base64, bare or in a data URL."""
    media_type, data = _split_data_url(source)
    if not source or (not media_type and ":" in source[:16]):
        refusal = "The server fetches no URLs and stores no files. Send the picture inline, as base64 data."
        return Placeholder("A picture", "only its address was sent", refusal)
    if (decoded := _from_base64(data)) is None:
        return Placeholder("A picture", "its data is damaged", "A picture's data is not valid base64.")
    try:
        return Picture(decoded)
    except RequestError as error:
        return Placeholder("A picture", "it is too large", str(error))


def _text_of(data: bytes, media_type: str, what: str) -> str:
    """In the charset that the media type states, or else as Strata reads any file. Raises StrataError."""
    if not (stated := _CHARSET.search(media_type)):
        return decode_text(data, what)
    charset = stated[1][:40]
    try:
        if codecs.lookup(charset).name in _NOT_CHARSETS:
            raise LookupError(charset)
        return encodable(data.decode(charset)).removeprefix("\ufeff")
    except (LookupError, ValueError):
        raise StrataError(f"{what} can't be read in the charset {charset!r}. Send it as UTF-8.") from None


def _text_file(data: bytes | None, media_type: str, what: str) -> str:
    if data is None:
        return Placeholder(what, "its data is damaged", f"{what} has data that is not valid base64.")
    try:
        text = _text_of(data, media_type, what)
    except StrataError as error:
        return Placeholder(what, "its text can't be decoded", str(error))
    if "\0" in text:
        return Placeholder(what, "it is not text", f"{what} holds zero bytes, as no text does. Send it as UTF-8.")
    return text


def file_parts(name: str, source: str, media_type: str = "") -> list[Part]:
    """Text and pictures can be read, and nothing else."""
    own_type, data = _split_data_url(source)
    media_type = own_type or media_type.lower()
    if media_type.startswith("image/"):
        return [picture_part(source)]
    kind = "A PDF" if "pdf" in media_type or name.lower().endswith(".pdf") else "A file"
    what = f"{kind} ({name[:80]})" if name else kind
    if media_type.startswith(_TEXT_TYPES) and source:
        is_plain_url = own_type and "base64" not in own_type
        decoded = unquote_to_bytes(data) if is_plain_url else _from_base64(data)
        return [*labels(File=name), _text_file(decoded, media_type, what)]
    refusal = f"{kind} can't be read as a document or file part. Send its text, or its pages as pictures."
    return [Placeholder(what, "you can only read it as plain text", refusal)]


def unknown_part(kind: str) -> Placeholder:
    refusal = f"Content of type {kind[:40]!r} isn't supported. Send text or pictures."
    return Placeholder(f"Content of type {kind[:40]}", "you can't read it", refusal)


def labels(**values: str) -> list[Part]:
    return [f"{label}: {value}" for label, value in values.items() if value]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _legible(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _legible(item) for key, item in value.items() if not key.startswith(("encrypted", "cache_control"))
        }
    if isinstance(value, list):
        return [_legible(item) for item in value]
    return "(left out)" if isinstance(value, str) and _ENCODED_DATA.fullmatch(value) else value


def opaque_unless(data: Any, known: Container[str]) -> Any:
    """A part of another type may use the known fields' names for anything, so it is kept only as a record of itself."""
    kind = data.get("type") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind in known:
        return data
    text = data.get("text")
    return {"type": kind, "text": text if isinstance(text, str) else "", "record": as_text(_legible(data))}
