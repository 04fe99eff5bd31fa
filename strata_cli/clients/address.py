"""A server that the user names by its address. Unlike one that is found by its record, it may be on any machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from strata_cli.base.errors import StrataError
from strata_cli.base.options import ServerOptions


@dataclass(frozen=True)
class NamedServer:
    url: str
    api_key: str | None = field(repr=False)
    packs: Sequence[str] = ()
    # These are filled in by `remote.load_model`.
    model: str = ""
    context: int = 0
    parallel: int = 0
    sees_pictures: bool = False
    starting: bool = False

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


def _base_url(text: str) -> str:
    """Takes what `strata connect` prints, which may end in /v1, and a bare HOST or HOST:PORT."""
    has_scheme = "://" in text
    wrong = StrataError(
        "--server takes an address such as http://192.168.1.20:8080.\nGive the one that `serve` prints."
    )
    try:
        parts = urlsplit(text if has_scheme else f"http://{text}")
        port = parts.port or (None if has_scheme else ServerOptions.port)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise wrong from None
    if parts.username or parts.password:
        raise StrataError("--server takes no name or password in the address.\nSet STRATA_API_KEY to the server's key.")
    if parts.scheme not in ("http", "https") or not host or not host.isprintable() or " " in host or parts.query:
        raise wrong
    place = f"[{host}]" if ":" in host else host
    path = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%", errors="replace")
    return f"{parts.scheme}://{place}{f':{port}' if port else ''}{path}"


def named_server(address: str, api_key: str | None) -> NamedServer:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise StrataError("The API key has a character that HTTP can't carry.\nCheck that it was copied whole.")
    return NamedServer(_base_url(address.strip()), key or None)
