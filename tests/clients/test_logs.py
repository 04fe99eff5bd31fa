"""A server's log is rotated as it grows, whether it is the server's standard error or a file that it opened."""

import os
import re
import subprocess
import sys

import pytest

from strata_cli.clients import logs
from strata_cli.clients.logs import LOG_VARIABLE, find_log, new_log, read_log, rotate_log

WRITER = """
import sys
from strata_cli.server import log_output
log_output._PART_BYTES = 2000
log_output.start_logging()
for number in range(300):
    log_output.log.info("line %d.", number)
print("Error: last words", file=sys.stderr)
"""


def write_in_background(log):
    with log.open("ab") as output:
        environment = os.environ | {LOG_VARIABLE: str(log)}
        subprocess.run([sys.executable, "-c", WRITER], stdout=output, stderr=output, env=environment, check=True)


def numbers(lines):
    return [int(number) for number in re.findall(r"line (\d+)\.", "\n".join(lines))]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_log_keeps_its_last_two_parts(home, in_background):
    if in_background:
        write_in_background(new_log())
    else:
        subprocess.run([sys.executable, "-c", WRITER], capture_output=True, check=True)
    log, _ = find_log(None)
    assert sorted(os.listdir(log.parent)) == [log.name, f"{log.name}.1"]
    assert all(path.stat().st_size < 2100 and b"\0" not in path.read_bytes() for path in log.parent.iterdir())
    lines = list(read_log(log, 1000, follow=False))
    assert numbers(lines) == list(range(numbers(lines)[0], 300)) and len(numbers(lines)) > 60
    assert ("last words" in lines[-1]) == in_background


def test_a_file_of_the_users_is_not_written_over_and_nothing_is_lost(home):
    log = new_log()
    (mine := log.with_name(f"{log.name}.1")).write_text("mine")
    write_in_background(log)
    assert numbers(read_log(log, 1000, follow=False)) == list(range(300))
    assert mine.read_text() == "mine" and "can't be rotated" in log.read_text()


def test_a_follower_gets_each_line_once_across_a_rotation(home, monkeypatch):
    log = new_log()
    monkeypatch.setattr(logs, "_in_use", lambda: {str(log)})
    with log.open("ab", buffering=0) as file:
        file.write(b"line 0.\n")
        following = read_log(log, 1, follow=True)
        assert next(following) == "line 0."
        file.write(b"line 1.\n")
        rotate_log(log, file.fileno(), 2)
        file.write(b"line 2.\n" * 20)  # so the log is no shorter than where the follower was
    monkeypatch.setattr(logs, "_in_use", set)
    assert numbers(following) == [1] + [2] * 20


def test_an_old_logs_earlier_part_is_deleted_with_it(home):
    log = new_log().rename(home / "logs" / "serve-20200101-000000-abcd.log")
    with log.open("ab") as file:
        rotate_log(log, file.fileno(), 2)
    for _ in range(11):
        new_log()
    assert not list(log.parent.glob("serve-2020*"))
