"""Which process a child is, and what is said of its death."""

import os
import sys

import pytest

from strata_cli.base.child import KILLED, Child, describe_exit
from tests.support.program import ROOT, is_gone

REPORTER = """
import os, sys, time
from strata_cli.base.child import connect_to_parent
connect_to_parent(print).send((os.getpid(), sys.prefix))
time.sleep(600)
"""


def test_a_childs_id_is_that_of_the_process_that_runs_its_code_in_the_same_venv(tmp_path):
    (tmp_path / "reporter.py").write_text(REPORTER)
    child = Child("reporter", {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])})
    try:
        assert next(iter(child.channel)) == (child.pid, sys.prefix)
    finally:
        child.kill()
    assert is_gone(child.pid)


@pytest.mark.parametrize(
    ("status", "last_words", "cause"),
    [
        (0xC0000005, "", "an access violation"),
        (0xC0000409, "GGML_ASSERT failed", "an abort: GGML_ASSERT failed"),
        (0xC0000006, "", "the model's file could not be read; it may have been changed, or its drive removed"),
        (0xE06D7363, "", "exit status 0xE06D7363"),
        (0xC0000017, "", KILLED),
        (1, "", KILLED),
        (1, "ValueError: no", "exit status 1: ValueError: no"),
    ],
)
def test_a_death_on_windows_is_put_in_words(status, last_words, cause):
    assert describe_exit(status, last_words, "win32") == cause
