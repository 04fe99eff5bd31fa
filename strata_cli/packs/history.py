"""What the store remembers besides its packs: the one last used, and every name that has meant one."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from strata_cli.base.files import write_atomically
from strata_cli.base.ownership import json_starting_with, lock_path, own_path

FORMAT = 1
_is_history = json_starting_with("format", "last_used_pack")


def _digest(name: str) -> str:
    return hashlib.sha256(name.lower().encode(errors="replace")).hexdigest()[:16]


class History(BaseModel):
    format: int = FORMAT
    last_used_pack: str | None = None
    # Hashes of every pack's name and source. They let a request for a removed pack be refused, without keeping
    # that pack's name or path in readable form.
    digests: set[str] = set()

    def knows(self, name: str) -> bool:
        return _digest(name) in self.digests

    def learn(self, names: Iterable[str]) -> None:
        self.digests.update(map(_digest, names))


def _path(root: Path) -> Path:
    return own_path(root / "pack-history.json", _is_history)


def read_history(root: Path) -> History:
    try:
        return History.model_validate_json(_path(root).read_bytes())
    except (OSError, ValidationError):
        return History()


@contextmanager
def changing_history(root: Path) -> Iterator[History]:
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path(root / "pack-history.lock")):
        before = read_history(root)
        history = before.model_copy(deep=True)
        yield history
        if history != before and history.format == FORMAT:
            write_atomically(_path(root), history.model_dump_json() + "\n")
