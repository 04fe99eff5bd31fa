"""Hashes of a model's files."""

import hashlib
import os
from pathlib import Path

from strata_cli.base.progress import Reporter

_SAMPLES = 256
_SAMPLE_BYTES = 2**16


def file_sha256(path: Path, reporter: Reporter) -> str:
    digest = hashlib.sha256()
    with reporter.task(f"Checking {path.name}", path.stat().st_size, in_bytes=True) as update, path.open("rb") as file:
        while block := file.read(8 * 2**20):
            digest.update(block)
            update(file.tell())
    return digest.hexdigest()


def sample_digest(path: Path) -> str:
    """A hash of 16 MiB, taken evenly from all over a file. It tells two models apart, but can't rule out damage."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
