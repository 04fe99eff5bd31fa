"""Runs the real program."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil

from strata_cli.clients.registry import running_servers, stop_server

ROOT = Path(__file__).parents[2]
STRATA = [sys.executable, "-P", "-m", "strata_cli"]
UNDER_WINE = sys.platform == "win32" and "WINEPREFIX" in os.environ

# What a shell, and above all cmd.exe, would change or obey.
AWKWARD_WORDS = [
    *("plain", "", "two words", "a&echo>made", 'a" & echo>made & "b', '"', "a|b", "<in", "a^b", "(a)", "a=b,c;d"),
    *("!PATH!", "$HOME", "ends in\\", 'a\\"b', '{"key": "a & b"}', "café"),
]
if not UNDER_WINE:  # unlike Windows, it expands a variable's value again
    AWKWARD_WORDS += ["%PATH%", "100%", "%1"]


def write_program(path, source):
    """Makes Python's `source` a program of that name. On Windows it is a batch file, as those that npm installs are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        path.with_suffix(".source").write_text(source, encoding="utf-8")
        path.with_suffix(".cmd").write_text(f'@"{sys.executable}" "%~dp0{path.stem}.source" %*\n', encoding="oem")
    else:
        path.write_text(f"#!{sys.executable}\n{source}", encoding="utf-8")
        path.chmod(0o755)


def strata(*arguments, stdin="", env=None, **options):
    command = [*STRATA, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, check=False, **options)


def succeeds(*arguments, **options):
    result = strata(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def fails(*arguments, **options):
    """Returns the error, having checked that it is a short one."""
    result = strata(*arguments, **options)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    error = result.stderr.partition("Error: ")[2]
    assert 0 < len(error) < 700, result.stderr
    return error


def start(*arguments, env=None):
    return subprocess.Popen(
        [*STRATA, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, record):
        self.record, self.url = record, record.url
        self.http = httpx2.Client(base_url=record.url, timeout=300, headers=record.headers, trust_env=False)

    def post(self, path, **body):
        return self.http.post(path, json={"temperature": 0, **body})

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def engine_status(self):
        return self.http.get("/_strata/status").json()["engine"]

    def engine_process(self):
        return next(c for c in psutil.Process(self.record.pid).children() if c.cmdline()[-1].endswith("engine.core"))

    def encoder_processes(self):
        children = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == self.record.pid)
        return [each for each in children if "strata_cli.engine.encoder.process" in (each.info["cmdline"] or ())]

    def metrics(self):
        lines = self.http.get("/metrics").text.splitlines()
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}

    def log(self):
        return Path(self.record.log).read_text()


@contextmanager
def serving(model, *arguments):
    url = succeeds("serve", model, "--background", "--port", 0, *arguments).stdout.split()[-1]
    server = Server(next(record for record in running_servers() if record.url == url))
    try:
        yield server
    finally:
        server.http.close()
        if not is_gone(server.record.pid):
            if sys.platform == "win32":  # where to terminate is to kill
                stop_server(server.record)
            else:
                psutil.Process(server.record.pid).terminate()
            eventually(lambda: is_gone(server.record.pid))
