"""Downloads that survive being killed.

A file arrives as NAME.part, in ranges fetched side by side. NAME.done lists the ranges that are safely on disk.
The file gets its own name only once its SHA-256 is right.
"""

import errno
import os
import threading
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import delete_file, replace_file, require_space
from strata_cli.base.progress import Reporter, Update
from strata_cli.packs.digests import file_sha256
from strata_cli.packs.hub import RemoteFile, Repository, with_retries
from strata_cli.packs.hub_requests import TransientError
from strata_cli.packs.work_folder import WorkFolder

RANGE_BYTES = 16 * 2**20  # part of the .done format: its lines are offsets of ranges this long
_CONNECTIONS = 6


class _AbandonedError(Exception):
    """Another range has failed for good, or the user has interrupted."""


class _Transfer:
    def __init__(self, repository: Repository, file: RemoteFile, target: Path) -> None:
        self._repository = repository
        self._file = file
        self._target = target
        self._part = target.with_name(target.name + ".part")
        self._journal = target.with_name(target.name + ".done")
        self._lock = threading.Lock()
        self._abandoned = threading.Event()
        self._done = self._read_journal()
        self._in_flight: dict[int, int] = {}

    @property
    def names(self) -> list[str]:
        return [self._target.name, self._part.name, self._journal.name]

    def _read_journal(self) -> set[int]:
        if not (self._part.exists() and self._journal.exists()):
            return set()
        lines = self._journal.read_bytes().split(b"\n")[:-1]  # a last line without its end was cut by a kill
        return {int(line) for line in lines if line.strip().isdigit()}  # on Windows they end in \r\n

    def _missing(self) -> list[int]:
        return [start for start in range(0, self._file.size, RANGE_BYTES) if start not in self._done]

    def bytes_left(self) -> int:
        if self._target.exists():
            return 0
        return sum(min(RANGE_BYTES, self._file.size - start) for start in self._missing())

    def _fetch(self, start: int, update: Update) -> None:
        """Fetches one range, or the whole file if the server sends that."""
        if start in self._done:
            return
        end = min(start + RANGE_BYTES, self._file.size)
        with self._repository.open(self._file, start, end) as response, self._part.open("r+b") as part:
            if response.status_code == 200:
                start, end = 0, self._file.size
            position = part.seek(start)
            for piece in response.iter_bytes():
                if self._abandoned.is_set():
                    raise _AbandonedError
                position += part.write(piece[: end - position])
                self._note(start, position - start, update)
                if position == end:
                    break
            if position < end:
                raise TransientError("the connection closed early")
            part.flush()
            os.fsync(part.fileno())
        with self._lock, self._journal.open("a") as journal:
            self._done.update(range(start, end, RANGE_BYTES))
            journal.writelines(f"{offset}\n" for offset in range(start, end, RANGE_BYTES))
            self._in_flight.pop(start, None)

    def _note(self, start: int, received: int, update: Update) -> None:
        with self._lock:
            self._in_flight[start] = received
            update(min(self._file.size, len(self._done) * RANGE_BYTES + sum(self._in_flight.values())))

    def _pause(self, seconds: float) -> None:
        if self._abandoned.wait(seconds):
            raise _AbandonedError

    def _fetch_missing(self, update: Update) -> None:
        def fetch(start: int) -> None:
            attempt = partial(self._fetch, start, update)
            with_retries(f"download {self._file.name}", attempt, self._repository.reporter, sleep=self._pause)

        self._part.touch()
        self._journal.write_text("".join(f"{start}\n" for start in sorted(self._done)))
        for start in self._missing()[:1]:  # alone, in case the server answers with the whole file
            fetch(start)
        # Unlike an executor's, this pool's threads aren't joined at exit, so a stalled connection can't hold up Ctrl+C.
        with ThreadPool(_CONNECTIONS) as pool:
            try:
                list(pool.imap_unordered(fetch, self._missing()))
            except BaseException:
                self._abandoned.set()
                raise

    def run(self, reporter: Reporter) -> None:
        name, size = self._file.name, self._file.size
        for last_try in (False, True):
            if self._target.exists():
                return
            with reporter.task(f"Downloading {name}", size, in_bytes=True) as update:
                self._fetch_missing(update)
            if self._is_intact(reporter):
                replace_file(self._part, self._target)
                delete_file(self._journal)
                return
            delete_file(self._journal)
            delete_file(self._part)
            self._done.clear()
            if not last_try:
                reporter.notice(f"{name} arrived damaged (its SHA-256 is wrong). Downloading it again.")
        raise StrataError(
            f"{name} arrived damaged twice: its SHA-256 is not the one that the Hub lists.\n"
            "A proxy or mirror may be changing it. Try again on another network; the other files are kept."
        )

    def _is_intact(self, reporter: Reporter) -> bool:
        if self._file.sha256 is None:
            return self._part.stat().st_size == self._file.size
        return file_sha256(self._part, reporter) == self._file.sha256


def download_folder(downloads: Path, repository: Repository, part: str) -> WorkFolder:
    return WorkFolder.near(downloads / f"{repository.name.replace('/', '--')}--{part}--{repository.revision[:12]}")


class Download:
    """Some files of a repository, on their way into one folder."""

    def __init__(self, repository: Repository, files: Sequence[RemoteFile], folder: WorkFolder) -> None:
        self._folder = folder
        self._name = repository.name
        self._transfers = [_Transfer(repository, file, folder.path / file.name) for file in files]

    def bytes_left(self) -> int:
        return sum(transfer.bytes_left() for transfer in self._transfers)

    def run(self, reporter: Reporter, extra_space: int = 0) -> None:
        require_space(self._folder.path, self.bytes_left() + extra_space, self._name)
        try:
            self._folder.claim(name for transfer in self._transfers for name in transfer.names)
            for transfer in self._transfers:
                transfer.run(reporter)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise StrataError(
                f"Can't write to {self._folder.path}: {error.strerror}.\n"
                "Free some space and run the same command again; the download resumes."
            ) from None
