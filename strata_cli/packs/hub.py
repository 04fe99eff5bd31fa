"""A repository on the Hugging Face Hub, at one pinned revision."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.header import (
    MAX_HEADER_BYTES,
    Header,
    IncompleteHeaderError,
    MalformedHeaderError,
    parse_header,
)
from strata_cli.packs.hub_requests import TransientError, endpoint, session, status_error, stream
from strata_cli.packs.manifest import Manifest
from strata_cli.packs.other_tools.hub_cache import hub_caches, snapshots_of
from strata_cli.packs.shards import is_draft_head_name

Result = TypeVar("Result")

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16)
_SHORTEST_WAIT_TOLD = 5
_EXPIRED = (400, 401, 403, 404, 410)  # how stores refuse a signed address that is too old
_CHECK_SECONDS = 5  # for asking whether a pack is up to date, which a start waits for
_SAFE_NAME = re.compile(r"\w[\w.+=,@() -]{0,200}")


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    sha256: str | None  # the Hub knows it for large files only
    blob_id: str | None = None  # Git's hash, which it has for every file

    @property
    def name(self) -> str:
        """In a pack, which has no folders. A head in MTP/ may have the same name as its model."""
        name = self.path.rsplit("/", 1)[-1]
        return f"mtp-{name}" if is_draft_head_name(self.path) and not is_draft_head_name(name) else name


@dataclass(frozen=True)
class Offline:
    """Says that the files were listed from the Hub's local cache, which may hold only part of the repository."""

    reason: str
    absent: tuple[str, ...] | None  # files that the cache lacks, if it has kept the whole listing


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    files: tuple[RemoteFile, ...]
    reporter: Reporter = field(default_factory=Reporter, compare=False)
    offline: Offline | None = None
    branch: str | None = None  # the branch, tag or commit that was asked for, unless it was the default
    # Where the Hub has sent each file's requests. Asking it again for every range would use up its quota.
    _addresses: dict[str, str] = field(default_factory=dict, compare=False)
    _listings: dict[str, tuple[RemoteFile, ...]] = field(default_factory=dict, compare=False)  # of other commits
    _headers: dict[RemoteFile, Header] = field(default_factory=dict, compare=False)  # many sizes share one draft head

    def is_origin_of(self, manifest: Manifest) -> bool:
        """Whether a pack is of this commit, or of an earlier one of this branch."""
        if manifest.source.lower() != self.name.lower():
            return False
        return manifest.revision == self.revision or (manifest.branch == self.branch and not manifest.replaced)

    def is_no_newer_than(self, manifest: Manifest) -> bool:
        """True for the pack's own commit, and always when offline: the cache's commit may be older than the pack's."""
        return manifest.revision == self.revision or self.offline is not None

    def cached(self, file: RemoteFile) -> Path | None:
        """The file in the Hub's own cache, if some other tool has fetched it, at this commit or unchanged since."""
        for snapshot in sorted(snapshots_of(self.name), key=lambda snapshot: snapshot.name != self.revision):
            path = snapshot / file.path
            if os.path.isfile(path) and path.stat().st_size == file.size and self._is_same(file, path, snapshot.name):
                return path
        return None

    def _is_same(self, file: RemoteFile, copy: Path, commit: str) -> bool:
        """The cache names a blob after its hash. Where it can't link to blobs, as on Windows, the Hub is asked."""
        if commit == self.revision:
            return True
        if not file.sha256:
            return False
        if copy.is_symlink():
            return copy.readlink().name == file.sha256
        if commit not in self._listings:
            try:
                self._listings[commit] = open_repository(self.name, commit, Reporter()).files
            except StrataError:  # the commit is gone
                self._listings[commit] = ()
        return file in self._listings[commit]

    @contextmanager
    def open(self, file: RemoteFile, start: int, end: int) -> Iterator[httpx2.Response]:
        """Asks for bytes [start, end). A server that ignores ranges answers 200 with the whole file."""
        url = huggingface_hub.hf_hub_url(self.name, file.path, revision=self.revision, endpoint=endpoint())
        address, wanted = self._addresses.get(file.path, url), {"Range": f"bytes={start}-{end - 1}"}
        with ExitStack() as requests:
            response = requests.enter_context(stream(address, wanted))
            if address != url and response.status_code in _EXPIRED:
                requests.close()
                # With no range, the Hub refuses the largest files.
                response = requests.enter_context(stream(url, wanted))
            self._accept(file, response)
            sent = response.headers.get("Content-Range", "")
            if response.status_code == 206 and not sent.startswith(f"bytes {start}-"):
                raise TransientError("the server sent the wrong part of the file")
            yield response

    def _accept(self, file: RemoteFile, response: httpx2.Response) -> None:
        if response.status_code not in (200, 206):
            raise status_error(self.name, response)
        if response.history:
            self._addresses[file.path] = str(response.url)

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
        return with_retries(f"read {file.name}", attempt, self.reporter)

    def read_header(self, file: RemoteFile) -> Header:
        """Reads a GGUF header without fetching the weights behind it."""
        if file not in self._headers:
            self._headers[file] = self._fetch_header(file)
        return self._headers[file]

    def _fetch_header(self, file: RemoteFile) -> Header:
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


def with_retries(
    purpose: str,
    attempt: Callable[[], Result],
    reporter: Reporter,
    waits: tuple[float, ...] | None = None,
    sleep: Callable[[float], object] = time.sleep,
) -> Result:
    for wait in (*(RETRY_SECONDS if waits is None else waits), None):
        try:
            return attempt()
        except hub_errors.OfflineModeIsEnabled:
            raise StrataError(f"Can't {purpose}: offline mode is on.\nUnset HF_HUB_OFFLINE.") from None
        except (TransientError, httpx2.RequestError) as error:
            reason, asked = str(error) or type(error).__name__, getattr(error, "wait", 0)
        if wait is not None:
            if asked >= _SHORTEST_WAIT_TOLD:
                reporter.notice(f"The Hub answered {reason}. Waiting {asked} seconds to {purpose}, as it asks.")
            sleep(max(wait, asked))
    raise StrataError(
        f"Can't {purpose} from {endpoint()}: {reason}.\nCheck the network and try again; a download resumes."
    )


def _is_safe(path: str) -> bool:
    """Whether a remote path can be used as a local one on any system."""
    return all(_SAFE_NAME.fullmatch(part) for part in path.split("/"))


@contextmanager
def _api(name: str) -> Iterator[huggingface_hub.HfApi]:
    """The Hub's client, with its errors turned into ours."""
    session()  # made here first, so that a bad proxy or certificate setting gets our message
    try:
        yield huggingface_hub.HfApi(endpoint=endpoint())
    except hub_errors.HfHubHTTPError as error:
        raise status_error(name, error.response) from None
    except hub_errors.HFValidationError:
        raise StrataError(f"{name} is not a valid repository name. Pass it as org/repo.") from None
    except (ValueError, KeyError, TypeError):
        raise TransientError("the answer is not a listing of files") from None


def _commit_of(name: str, revision: str | None, timeout: float) -> str:
    with _api(name) as api:
        commit = api.model_info(name, revision=revision, timeout=timeout).sha or ""
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise ValueError("no commit")
    return commit


def newest_commit(name: str, revision: str | None) -> str:
    """One quick request, with no retries."""
    return with_retries(f"get {name}", lambda: _commit_of(name, revision, _CHECK_SECONDS), Reporter(), ())


def _list_remote(name: str, revision: str | None, reporter: Reporter) -> Repository:
    commit = _commit_of(name, revision, 20)
    with _api(name) as api:
        files = tuple(
            RemoteFile(entry.path, int(entry.size), entry.lfs.sha256 if entry.lfs else None, entry.blob_id)
            for entry in api.list_repo_tree(name, recursive=True, revision=commit)
            if isinstance(entry, huggingface_hub.RepoFile) and _is_safe(entry.path)
        )
    return Repository(name, commit, files, reporter, branch=revision)


def _absent_from_cache(name: str, folder: Path, cache: Path) -> tuple[str, ...] | None:
    try:
        listing = huggingface_hub.get_cached_repo_tree(name, revision=folder.name, cache_dir=cache)
    except hub_errors.CachedRepoTreeNotFoundError:
        return None
    return tuple(entry.path for entry in listing if not (folder / entry.path).is_file())


def _list_cached(name: str, revision: str | None, reporter: Reporter, reason: str, cache: Path) -> Repository | None:
    try:
        folder = Path(
            huggingface_hub.snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True)
        )
    except hub_errors.IncompleteSnapshotError as error:  # it may still hold all of one size
        folder = Path(error.snapshot_path)
    except (OSError, ValueError):
        return None
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = (RemoteFile(inner, path.stat().st_size, None) for inner, path in paths.items() if _is_safe(inner))
    offline = Offline(reason, _absent_from_cache(name, folder, cache))
    return Repository(name, folder.name, tuple(files), reporter, offline, branch=revision)


def open_repository(name: str, revision: str | None, reporter: Reporter) -> Repository:
    """Lists a repository, or if the Hub can't be reached, what its local cache holds of it."""
    try:
        return with_retries(f"get {name}", lambda: _list_remote(name, revision, reporter), reporter, RETRY_SECONDS[:2])
    except StrataError as error:
        for cache in hub_caches():
            if cached := _list_cached(name, revision, reporter, str(error), cache):
                return cached
        raise
