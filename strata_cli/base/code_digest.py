"""Tells one state of Strata's code from another. The version number can't: a `git pull` seldom changes it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import xxhash

import strata_cli


class CodeDigest(NamedTuple):
    source: str  # the same on every machine that has this code
    kernels: str  # of this machine's build


def _digest(folders: Iterable[str], *patterns: str) -> str:
    found = {
        path.relative_to(folder).as_posix(): path
        for folder in folders
        for pattern in patterns
        for path in Path(folder).glob(pattern)
    }
    digest = xxhash.xxh3_64()
    for name, path in sorted(found.items()):
        with suppress(OSError):  # an editor's lock file, or one that an update has just deleted
            content = path.read_bytes().replace(b"\r\n", b"\n")  # Git for Windows changes the line ends
            digest.update(name.encode(errors="replace") + b"\0" + content)
    return digest.hexdigest()


def code_on_disk() -> CodeDigest:
    folders = strata_cli.__path__  # an editable install has two: the source, and what was built
    return CodeDigest(_digest(folders, "**/*.py"), _digest(folders, "llama/*.so", "llama/*.dll"))


@cache
def running_code() -> CodeDigest:
    """What was on disk at the first call, so a process that lives long makes one as it starts."""
    return code_on_disk()
