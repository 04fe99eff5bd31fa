"""What every client's settings share. None of them asks the server for its context size, so each is told."""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from strata_cli.base.folders import data_folder
from strata_cli.base.ownership import Recogniser, own_path, write_own
from strata_cli.clients.folders import writable_folder
from strata_cli.clients.registry import RunningServer

TIMEOUT_SECONDS = 3600  # a long prompt on a CPU takes far longer than clients expect
TIMEOUT_MS = TIMEOUT_SECONDS * 1000

KEY_VARIABLE = "STRATA_API_KEY"  # printed settings name it, and never hold the key
LAUNCH_KEY_VARIABLE = "STRATA_AGENT_KEY"  # `launch` sets it, to a placeholder if the server has no key
NO_PROXY_VARIABLES = ("no_proxy", "NO_PROXY")


class ClientSettings(NamedTuple):
    """What `strata connect` prints."""

    instruction: str  # where the settings go
    settings: str


def api_key(server: RunningServer) -> str:
    return server.api_key or "none"  # clients refuse to start without one


def key_reference(server: RunningServer, pattern: str) -> str:
    """`pattern` is the client's way to name a variable, with %s for the name."""
    return pattern % KEY_VARIABLE if server.api_key else api_key(server)


def reply_room(server: RunningServer) -> int:
    return min(32_000, server.context // 4)


def modalities(server: RunningServer) -> list[str]:
    return ["text", "image"] if server.sees_pictures else ["text"]


def _hosts(listing: str) -> list[str]:
    return listing.replace(",", " ").split()


def bypasses_proxy(server: RunningServer, no_proxy: str) -> bool:
    return no_proxy.strip() == "*" or urlsplit(server.url).hostname in _hosts(no_proxy)


def without_proxy(server: RunningServer, *listings: str) -> dict[str, str]:
    """Variables that keep requests to the server from any proxy, and keep the user's own exceptions."""
    own = [*(os.environ.get(name, "") for name in NO_PROXY_VARIABLES), *listings]
    if any(listing.strip() == "*" for listing in own):
        return dict.fromkeys(NO_PROXY_VARIABLES, "*")  # most programs take it only on its own
    host = urlsplit(server.url).hostname or ""
    spellings = [host, f"[{host}]"] if ":" in host else [host]
    hosts = dict.fromkeys([*_hosts(",".join(own)), *spellings])
    return dict.fromkeys(NO_PROXY_VARIABLES, ",".join(hosts))


def keep_file(folder: str, name: str, text: str, recognise: Recogniser) -> Path:
    """Writes a file that printed settings point to, in the data folder, readable by its owner alone."""
    path = own_path(writable_folder(data_folder() / folder) / name, recognise)
    write_own(path, text, recognise, is_secret=True)
    return path
