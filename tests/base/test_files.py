"""Replacing and deleting files that someone has open. Only on Windows is that refused, so elsewhere it is imitated."""

import os
import sys
import threading

import pytest

from strata_cli.base import files
from strata_cli.base.files import delete_file, patiently, write_atomically


@pytest.mark.parametrize("is_secret", [False, True])
def test_a_file_that_is_being_read_is_replaced_and_deleted_once_it_is_closed(tmp_path, is_secret):
    (path := tmp_path / "record.json").write_text("old")
    threading.Timer(0.05, path.open().close).start()
    write_atomically(path, "new", is_secret=is_secret)
    assert path.read_text() == "new" and os.listdir(tmp_path) == [path.name]
    threading.Timer(0.05, path.open().close).start()
    delete_file(path)
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere an open file can be replaced")
def test_a_file_that_stays_open_is_left_whole(tmp_path):
    (path := tmp_path / "record.json").write_text("old")
    with path.open(), pytest.raises(PermissionError):
        write_atomically(path, "new")
    assert path.read_text() == "old" and os.listdir(tmp_path) == [path.name]


def failing(*errors):
    remaining = list(errors)

    def action():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return action


def test_only_a_refusal_is_tried_again_and_only_on_windows_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(files, "_OPEN_FILES_ARE_HELD", True)
    assert patiently(failing(PermissionError(), PermissionError())) == "done"
    with pytest.raises(FileNotFoundError):
        patiently(failing(FileNotFoundError()))
    with pytest.raises(PermissionError):
        patiently(failing(*[PermissionError()] * 1000), seconds=0.02)
    monkeypatch.setattr(files, "_OPEN_FILES_ARE_HELD", False)
    with pytest.raises(PermissionError):
        patiently(failing(PermissionError()))
