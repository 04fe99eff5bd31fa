"""The files in `servers/` by which a running server is found.

Each server writes PID.json, and holds a lock on PID.lock for as long as it lives. The system drops the lock however the
process ends, so a record that a crash left behind is never mistaken for whichever process has its number now.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from itertools import count
from pathlib import Path

from filelock import FileLock

import strata_cli
from strata_cli.base.code_digest import running_code
from strata_cli.base.files import open_to_read
from strata_cli.base.folders import data_folder
from strata_cli.base.ownership import delete_own, is_plain_file, json_starting_with, write_own
from strata_cli.clients.folders import writable_folder

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_FORMAT = 1
_RECORD_NAME = re.compile(r"[0-9]+(-[0-9]+)?\.json")
_is_record = json_starting_with("format", "pid", "url", "model", "context", "parallel")


def this_code() -> str:
    return "-".join(running_code())


@dataclass(frozen=True)
class RunningServer:
    pid: int
    url: str  # as this machine reaches it
    model: str
    context: int
    parallel: int
    sees_pictures: bool
    api_key: str | None = field(repr=False)  # the record is readable by its owner alone
    log: str
    starting: bool = False  # until its first model has loaded, when the facts about that are filled in
    host: str = "127.0.0.1"  # the address that it listens on
    saves_conversations: bool = True  # false if it was started with --disk-cache-gib 0
    notices: str = ""  # of its latest load, for the command that started it in the background
    version: str = strata_cli.__version__
    code: str = field(default_factory=this_code)
    stop_key: str = field(default="", repr=False, compare=False)  # shows that a request to stop is its owner's

    @property
    def port(self) -> int:
        return int(self.url.rsplit(":", 1)[1])

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}


@dataclass
class Records:
    running: dict[Path, RunningServer] = field(default_factory=dict)
    unreadable: list[Path] = field(default_factory=list)  # files and folders that may hide a running server


def _folder() -> Path:
    return writable_folder(data_folder() / "servers")


def _lock_of(record: Path) -> Path:
    return record.with_suffix(".lock")


def _claim_name(pid: int) -> Path:
    """Creates the lock's file. PID.json may be the user's, or that of a server in another container."""
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        record = folder / (f"{pid}.json" if number == 1 else f"{pid}-{number}.json")
        if not os.path.lexists(record):
            with suppress(FileExistsError):
                _lock_of(record).touch(exist_ok=False)
                break
    return record


def _delete_lock(record: Path) -> None:
    with suppress(OSError):
        delete_own(_lock_of(record), lambda content: not content)


@contextmanager
def holding_record(server: RunningServer) -> Iterator[tuple[Path, Callable[[RunningServer], None]]]:
    """Yields the record's path, and a function that brings it up to date."""

    def write(facts: RunningServer) -> None:
        write_own(record, json.dumps({"format": _FORMAT, **asdict(facts)}), _is_record, is_secret=True)

    record = _claim_name(server.pid)
    try:
        with FileLock(_lock_of(record)):
            write(server)
            try:
                yield record, write
            finally:
                with suppress(OSError):  # the folder may have become read-only, and the lock's release says enough
                    delete_own(record, _is_record)
    finally:
        _delete_lock(record)


def _is_locked(lock: Path) -> bool:
    """FileLock opens its file for writing, so it can't tell in a read-only folder."""
    if not is_plain_file(lock):
        return False
    with open_to_read(lock) as file:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that two readers don't fool each other
        except (BlockingIOError, PermissionError):
            return True
    return False


def _read(record: Path) -> RunningServer | None:
    """None if the file is not Strata's."""
    with open_to_read(record) as file:
        if not _is_record(content := file.read()):
            return None
    stored = json.loads(content)
    if stored["format"] != _FORMAT:
        raise ValueError("a newer format")
    known = {each.name: stored[each.name] for each in fields(RunningServer) if each.name in stored}
    return RunningServer(**{"version": "", "code": "", **known})  # earlier releases wrote neither


def _look_in(folder: Path, found: Records) -> None:
    try:
        records = [folder / name for name in os.listdir(folder) if _RECORD_NAME.fullmatch(name)]
    except PermissionError:
        found.unreadable.append(folder)
        return
    except OSError:  # there is no such folder
        return
    for record in records:
        try:
            record.lstat()  # raises in a folder that can be listed and not entered
            if not _is_locked(_lock_of(record)):
                with suppress(OSError):
                    if folder == _folder() and delete_own(record, _is_record):
                        _delete_lock(record)
            elif is_plain_file(record) and (server := _read(record)):
                found.running[record] = server
        except FileNotFoundError:
            continue  # its server has just stopped
        except (OSError, ValueError, TypeError):
            found.unreadable.append(record)


def read_records() -> Records:
    """Also deletes those that a crash left behind, where it may."""
    found = Records()
    # If `servers` is a link, it is read and never written: a server of an earlier release may be recorded there.
    for folder in {data_folder() / "servers", _folder()}:
        _look_in(folder, found)
    return found
