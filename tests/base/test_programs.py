"""Arguments reach a program unchanged. On Windows it is a batch file here, as npm's are."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.programs import batch_command, command_for, find_program
from tests.support.program import AWKWARD_WORDS, UNDER_WINE, write_program

ECHO = "import json, sys\nprint(json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize("folder", ["bin", "R&D (x86)" if UNDER_WINE else "R&D (x86) 100%"])
def test_arguments_arrive_as_they_were_given_and_run_nothing(tmp_path, folder):
    write_program(tmp_path / folder / "echoing", ECHO)
    words, variables = command_for(find_program("echoing", tmp_path, folder), AWKWARD_WORDS)
    done = subprocess.run(words, env=os.environ | variables, cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout) == AWKWARD_WORDS and os.listdir(tmp_path) == [folder]


def test_cmd_exe_is_given_no_argument_outside_quotes_or_where_it_expands_variables():
    words, variables = batch_command(Path("a&b.cmd"), ["-p", 'say "hi" & %PATH%', "", "C:\\dir\\", 'a\\"b'])
    ((name, line),) = variables.items()
    assert words[1:] == ["/d", "/v:off", "/c", f"%{name}%"]
    assert line == r'''"a&b.cmd" -p "say ""hi"" & %PATH%" "" "C:\dir\\" "a\\""b"'''


@pytest.mark.parametrize(
    ("word", "reason"),
    [("a\nb", "line break"), ("a\rb", "line break"), ("a" * 8000, "8,013")],
    ids=["LF", "CR", "long"],
)
def test_what_a_batch_file_would_cut_short_is_refused(word, reason):
    with pytest.raises(StrataError, match=reason):
        batch_command(Path("claude.cmd"), [word])


def test_a_path_that_ends_in_its_separator_does_not_name_the_current_folder(tmp_path):
    write_program(tmp_path / "claude", ECHO)
    assert find_program("claude", tmp_path, f"{tmp_path / 'bin'}{os.pathsep}") is None
