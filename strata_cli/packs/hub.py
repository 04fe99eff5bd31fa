"""A repository on the Hugging Face Hub, at one pinned revision."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import (
    MAX_HEADER_BYTES,
    Header,
    IncompleteHeaderError,
    MalformedHeaderError,
    parse_header,
)

Result = TypeVar("Result")

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16)
_LONGEST_RETRY_AFTER = 120
_TIMEOUT = httpx2.Timeout(60, connect=10)
_SAFE_NAME = re.compile(r"\w[\w.+=,@() -]{0,200}")


class TransientError(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    sha256: str | None  # the Hub knows it for large files only

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    files: tuple[RemoteFile, ...]

    def cached(self, file: RemoteFile) -> Path | None:
        """The file in the Hub's own cache, if some other tool has fetched it."""
        found = huggingface_hub.try_to_load_from_cache(self.name, file.path, revision=self.revision)
        return Path(found) if isinstance(found, str) and os.path.getsize(found) == file.size else None

    @contextmanager
    def open(self, file: RemoteFile, start: int, end: int) -> Iterator[httpx2.Response]:
        """Asks for bytes [start, end). A server that ignores ranges answers 200 with the whole file."""
        url = huggingface_hub.hf_hub_url(self.name, file.path, revision=self.revision, endpoint=_endpoint())
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        if token := huggingface_hub.get_token():
            headers["Authorization"] = f"Bearer {token}"  # httpx drops it on a redirect to another origin
        session = huggingface_hub.get_session()
        with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as response:
            if response.status_code not in (200, 206):
                raise _status_error(self.name, response)
            sent = response.headers.get("Content-Range", "")
            if response.status_code == 206 and not sent.startswith(f"bytes {start}-"):
                raise TransientError("the server sent the wrong part of the file")
            yield response

    def read_start(self, file: RemoteFile, size: int) -> bytes:
        def attempt() -> bytes:
            data = bytearray()
            with self.open(file, 0, min(size, file.size)) as response:
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) >= size:
                        break
            return bytes(data[:size])

        if cached := self.cached(file):
            with cached.open("rb") as local:
                return local.read(size)
        return with_retries(f"read {file.name}", attempt)

    def read_header(self, file: RemoteFile) -> Header:
        """Reads a GGUF header without fetching the weights behind it."""
        size = 2**18
        while True:
            try:
                return parse_header(self.read_start(file, size))
            except IncompleteHeaderError:
                reason = "it ends inside its header"
                if size < min(file.size, MAX_HEADER_BYTES):
                    size = min(size * 8 if size < 2**24 else size * 2, MAX_HEADER_BYTES)
                    continue
            except MalformedHeaderError as error:
                reason = str(error)
            raise StrataError(f"{file.path} in {self.name} is not a valid GGUF file: {reason}.\nChoose another.")


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _status_error(repository: str, response: httpx2.Response) -> Exception:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if status in (408, 429) or status >= 500:
        wait = response.headers.get("Retry-After", "")
        return TransientError(f"HTTP {status}", min(int(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0)
    if code == "GatedRepo":
        return StrataError(
            f"{repository} is gated: its authors must grant you access.\n"
            f"Accept their terms at {_endpoint()}/{repository}, then set HF_TOKEN to a token of that account."
        )
    if code == "RevisionNotFound":
        return StrataError(f"{repository} has no such branch or commit. Pass just {repository} for the newest.")
    return StrataError(
        f"The Hub has no repository {repository} that you can read (HTTP {status}).\n"
        "Check the spelling. If it is private, set HF_TOKEN."
    )


def with_retries(
    purpose: str,
    attempt: Callable[[], Result],
    waits: tuple[float, ...] | None = None,
    sleep: Callable[[float], object] = time.sleep,
) -> Result:
    for wait in (*(RETRY_SECONDS if waits is None else waits), None):
        try:
            return attempt()
        except hub_errors.OfflineModeIsEnabled:
            raise StrataError(f"Can't {purpose}: offline mode is on.\nUnset HF_HUB_OFFLINE.") from None
        except (TransientError, httpx2.RequestError) as error:
            reason = str(error) or type(error).__name__
            if wait is not None:
                sleep(max(wait, getattr(error, "wait", 0)))
    raise StrataError(
        f"Can't {purpose} from {_endpoint()}: {reason}.\nCheck the network and try again; a download resumes."
    )


def _is_safe(path: str) -> bool:
    """Whether a remote path can be used as a local one on any system."""
    return all(_SAFE_NAME.fullmatch(part) for part in path.split("/"))


def _list_remote(name: str, revision: str | None) -> Repository:
    api = huggingface_hub.HfApi(endpoint=_endpoint())
    try:
        commit = api.model_info(name, revision=revision, timeout=20).sha or ""
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise ValueError("no commit")
        files = tuple(
            RemoteFile(entry.path, int(entry.size), entry.lfs.sha256 if entry.lfs else None)
            for entry in api.list_repo_tree(name, recursive=True, revision=commit)
            if isinstance(entry, huggingface_hub.RepoFile) and _is_safe(entry.path)
        )
    except hub_errors.HfHubHTTPError as error:
        raise _status_error(name, error.response) from None
    except hub_errors.HFValidationError:
        raise StrataError(f"{name} is not a valid repository name. Pass it as org/repo.") from None
    except (ValueError, KeyError, TypeError):
        raise TransientError("the answer is not a listing of files") from None
    return Repository(name, commit, files)


def _list_cached(name: str, revision: str | None) -> Repository | None:
    try:
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True))
    except (OSError, ValueError):
        return None
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = (RemoteFile(inner, path.stat().st_size, None) for inner, path in paths.items() if _is_safe(inner))
    return Repository(name, folder.name, tuple(files))


def open_repository(name: str, revision: str | None = None) -> Repository:
    """Lists a repository. If the Hub can't be reached, what its local cache holds will do."""
    try:
        return with_retries(f"get {name}", lambda: _list_remote(name, revision), RETRY_SECONDS[:2])
    except StrataError:
        if cached := _list_cached(name, revision):
            return cached
        raise
