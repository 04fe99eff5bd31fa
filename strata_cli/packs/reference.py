"""What a user typed for a model, sorted into a local path or a Hub repository."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import unquote, urlsplit

from strata_cli.base.errors import StrataError
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.manifest import Pack

_REPOSITORY = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w.-]+))?", re.ASCII)
HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")


@dataclass(frozen=True)
class HubReference:
    repository: str
    quant: str | None = None
    revision: str | None = None
    path: str | None = None  # a file or folder in the repository
    is_short: bool = False  # a short name, which leaves the size to Strata unless it has a quant

    @property
    def branch(self) -> str | None:
        return None if self.revision == "main" else self.revision

    def fits(self, pack: Pack) -> bool:
        """Whether a pack of this repository is of the branch and the file that are asked for."""
        manifest = pack.manifest
        is_of_branch = self.branch in (manifest.branch, manifest.revision)
        if self.path is None:
            return is_of_branch
        return is_of_branch and any(
            Path(file.path).name == self.path for file in manifest.files if file.role == "model"
        )


def _parse_address(text: str) -> HubReference:
    try:
        address = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError:
        raise StrataError(f"{text} is not a valid address. Pass the model as org/repo.") from None
    parts = [unquote(part) for part in address.path.split("/") if part]
    match = _REPOSITORY.fullmatch("/".join(parts[:2]))
    hosts = (*HUB_HOSTS, urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc)
    if not match or address.netloc.lower() not in hosts:
        raise StrataError(f"{text} is not a model on huggingface.co.\nDownload the file yourself, and pass its path.")
    if len(parts) > 3 and parts[2] in ("blob", "resolve", "tree"):
        return HubReference(match["repository"], None, parts[3], "/".join(parts[4:]) or None)
    return HubReference(match["repository"], match["quant"])


def parse_hub_reference(text: str) -> HubReference | None:
    """A short name, org/repo or an address on the Hub."""
    text = text.removesuffix(":latest")
    if "://" in text or text.lower().startswith(tuple(f"{host}/" for host in HUB_HOSTS)):
        return _parse_address(text)
    name, _, quant = text.partition(":")
    if repository := SHORT_NAMES.get(name.lower()):
        return HubReference(repository, quant or None, is_short=True)
    match = _REPOSITORY.fullmatch(text)
    if match and not text.endswith(".gguf"):
        return HubReference(match["repository"], match["quant"])
    return None


def existing_path(text: str) -> Path | None:
    path = os.path.abspath(os.path.expanduser(text))
    return Path(path) if text and os.path.exists(path) else None


def unknown_name_advice(text: str, names: list[str], otherwise: str = "`strata models` lists them.") -> str:
    close = get_close_matches(text.partition(":")[0].lower(), names, 1)
    return f"Did you mean {close[0]}?" if close else otherwise


def parse_reference(text: str, pack_names: list[str]) -> Path | HubReference:
    if found := existing_path(text) or parse_hub_reference(text):
        return found
    if text.lower().endswith(".gguf") or "/" in text or os.sep in text:
        raise StrataError(
            f"There is no file or folder at {os.path.abspath(os.path.expanduser(text))}.\nCheck the path."
        )
    anything = (
        f"Pass a pack from `strata models`, a .gguf file, org/repo, or one of {', '.join(SHORT_NAMES)}. "
        "`strata pack` lists the models of other tools."
    )
    advice = unknown_name_advice(text, [*pack_names, *SHORT_NAMES], anything)
    raise StrataError(f"There is no pack, file or folder called {text!r}.\n{advice}")
