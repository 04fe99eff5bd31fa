"""What a user typed for a model, sorted into a local path or a Hub repository."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import unquote, urlsplit

from strata_cli.base.errors import StrataError
from strata_cli.packs.catalogue import SHORT_NAMES

_REPOSITORY = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w.-]+))?", re.ASCII)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


@dataclass(frozen=True)
class HubReference:
    repository: str
    quant: str | None = None
    revision: str | None = None
    path: str | None = None  # a file or folder in the repository
    is_short: bool = False  # a short name, which leaves the size to Strata unless it has a quant


def _parse_address(text: str) -> HubReference:
    try:
        address = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:
        raise StrataError(f"{text} is not a valid address. Pass the model as org/repo.") from None
    parts = [unquote(part) for part in address.path.split("/") if part]
    match = _REPOSITORY.fullmatch("/".join(parts[:2]))
    hosts = (*_HUB_HOSTS, urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc)
    if not match or address.netloc.lower() not in hosts:
        raise StrataError(f"{text} is not a model on huggingface.co.\nDownload the file yourself, and pass its path.")
    if len(parts) > 3 and parts[2] in ("blob", "resolve", "tree"):
        return HubReference(match["repository"], None, parts[3], "/".join(parts[4:]) or None)
    return HubReference(match["repository"], match["quant"])


def parse_reference(text: str, pack_names: list[str]) -> Path | HubReference:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.exists(path):
        return path
    if "://" in text or text.lower().startswith(tuple(f"{host}/" for host in _HUB_HOSTS)):
        return _parse_address(text)
    name, _, quant = text.partition(":")
    if repository := SHORT_NAMES.get(name.lower()):
        return HubReference(repository, quant or None, is_short=True)
    match = _REPOSITORY.fullmatch(text)
    if match and not text.endswith(".gguf"):
        return HubReference(match["repository"], match["quant"])
    if text.lower().endswith(".gguf") or "/" in text or os.sep in text:
        raise StrataError(f"There is no file or folder at {path}.\nCheck the path.")
    close = get_close_matches(name.lower(), [*pack_names, *SHORT_NAMES], 1)
    anything = f"Pass a pack from `strata models`, a .gguf file, org/repo, or one of {', '.join(SHORT_NAMES)}."
    advice = f"Did you mean {close[0]}?" if close else anything
    raise StrataError(f"There is no pack, file or folder called {text!r}.\n{advice}")
