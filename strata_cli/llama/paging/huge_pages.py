"""Has Linux cache parts of a file in huge pages. Any later mapping of the file then gets them too."""

import mmap
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 * 2**20
_READ_AHEAD = 2 * _HUGE_PAGE  # how far the system reads past what it is asked for
_STEP = 32 * _HUGE_PAGE  # no other thread runs meanwhile
_LONGEST_COLLAPSE_SECONDS = 2  # the cache keeps what was done, so the next start gets further


def steps_within(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Runs of whole huge pages, as (start, length), that stay inside the ranges even with the system's read-ahead.

    Ranges less than a page apart count as one.
    """
    joined: list[list[int]] = []
    for start, size in sorted(ranges):
        if joined and start - joined[-1][1] < mmap.PAGESIZE:
            joined[-1][1] = start + size
        else:
            joined.append([start, start + size])
    steps = []
    for start, end in joined:
        first, last = -(-start // _HUGE_PAGE) * _HUGE_PAGE, end // _HUGE_PAGE * _HUGE_PAGE - _READ_AHEAD
        steps += [(offset, min(_STEP, last - offset)) for offset in range(first, last, _STEP)]
    return steps


def cache_in_huge_pages(path: Path, ranges: Iterable[tuple[int, int]]) -> None:
    """Where the kernel or the file system can't, the pages stay small."""
    if not (steps := steps_within(ranges)):
        return
    with suppress(OSError), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        mapping.madvise(mmap.MADV_HUGEPAGE)
        for step in steps:
            mapping.madvise(MADV_POPULATE_READ, *step)
        deadline = time.monotonic() + _LONGEST_COLLAPSE_SECONDS
        for step in steps:  # for what was in the cache already, as after a download
            if time.monotonic() < deadline:
                mapping.madvise(_MADV_COLLAPSE, *step)
