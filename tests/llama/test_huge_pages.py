import mmap
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_cli.llama.paging.huge_pages import MADV_POPULATE_READ, cache_in_huge_pages, steps_within

MIB = 2**20


def test_tensors_with_only_padding_between_them_are_read_as_one():
    ranges = [(51 * MIB + 32, 50 * MIB), (MIB, 50 * MIB), (200 * MIB, 5 * MIB)]
    assert steps_within(ranges) == [(2 * MIB, 64 * MIB), (66 * MIB, 30 * MIB)]


@given(st.lists(st.tuples(st.integers(4096, 9 * MIB), st.integers(1, 200 * MIB)), max_size=5))
def test_neither_a_step_nor_what_is_read_ahead_of_it_touches_a_tensor_left_on_disk(gaps_and_sizes):
    ranges, end = [], 0
    for gap, size in gaps_and_sizes:
        ranges.append((end + gap, size))
        end += gap + size
    for offset, length in steps_within(ranges):
        assert length > 0 and offset % (2 * MIB) == length % (2 * MIB) == 0
        assert any(start <= offset and offset + length + 4 * MIB <= start + size for start, size in ranges)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
def test_each_step_is_read_into_huge_pages_and_the_file_is_left_unmapped(tmp_path, monkeypatch):
    """Whether the system then grants huge pages depends on its kernel and its file system."""
    path, data, advice = tmp_path / "weights", bytes(range(256)) * (12 * MIB // 256), []

    class Recorded(mmap.mmap):
        def madvise(self, *arguments):
            advice.append(arguments)
            with suppress(OSError):
                super().madvise(*arguments)

    monkeypatch.setattr(mmap, "mmap", Recorded)
    path.write_bytes(data)
    cache_in_huge_pages(path, [(MIB, len(data) - MIB)])
    assert advice[:2] == [(mmap.MADV_HUGEPAGE,), (MADV_POPULATE_READ, 2 * MIB, 6 * MIB)]
    assert path.read_bytes() == data and str(path) not in Path("/proc/self/maps").read_text()
