"""Brings .venv up to date, showing progress on standard error, and then runs Strata from it."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strata_cli.installer.hardware import SetupError, System, choose_accelerator, find_compiler
from strata_cli.installer.steps import Step, environment_python, plan_steps

_BUILD_PROGRESS = re.compile(r"\[(\d+)/(\d+)\]|\[ *(\d+)%\]")  # as Ninja and Make print it


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _run(step: Step, log: Path) -> None:
    _say(step.description)
    began, shown, last_lines = time.monotonic(), -1, deque[str](maxlen=15)
    process = subprocess.Popen(
        step.command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=dict(step.environment),
        text=True,
        errors="replace",
    )
    with process, log.open("w", encoding="utf-8") as file:
        for line in process.stdout or ():
            file.write(line)
            last_lines.append(line[:300].rstrip())
            if match := _BUILD_PROGRESS.search(line[:40]):
                percent = int(match[3] or 100 * int(match[1]) // max(int(match[2]), 1))
                if sys.stderr.isatty():
                    _say(f"\r  [{'#' * (percent // 4):<25}] {percent}%, {time.monotonic() - began:.0f} s ", "")
                elif percent // 20 != shown // 20:
                    _say(f"  {percent}%")
                shown = percent
    if shown >= 0 and sys.stderr.isatty():
        _say("")
    if process.returncode:
        raise SetupError(
            "\n".join(last_lines) + f"\n\nThat step failed; its whole output is in {log}.\n"
            "Check the network and the compiler. To build without the GPU, set STRATA_GPU=none."
        )


@contextmanager
def _only_installer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make_environment(root: Path, python: Path) -> None:
    marker = root / ".venv" / "setup" / "environment.done"
    if python.exists() and marker.exists():
        return
    _say("Making .venv")
    for stale in marker.parent.glob("*.done"):
        stale.unlink()
    for link in python.parent.glob("python*"):  # they may point to a Python that has been removed
        if not link.exists():
            link.unlink()
    result = subprocess.run(
        [sys.executable, "-m", "venv", str(root / ".venv")], capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise SetupError(
            f"{(result.stdout + result.stderr).strip()}\nPython can't make a virtual environment. "
            f"On Debian and Ubuntu, run:\n  sudo apt-get install python{sys.version_info[0]}.{sys.version_info[1]}-venv"
        )
    marker.touch()


def install(root: Path, system: System, extras: Sequence[str]) -> Path:
    """Returns the environment's Python."""
    records, python = root / ".venv" / "setup", environment_python(root, system)
    gpu = choose_accelerator(system)
    with _only_installer(records):

        def pending(steps: list[Step]) -> list[Step]:
            done = {path.stem: path.read_text() for path in records.glob("*.done")} if python.exists() else {}
            return [step for step in steps if done.get(step.name) != step.fingerprint]

        if not pending(plan_steps(root, system, None, gpu, extras)):
            return python
        steps = plan_steps(root, system, find_compiler(system), gpu, extras)
        if gpu.notice:
            _say(gpu.notice)
        _make_environment(root, python)
        for step in pending(steps):
            (records / f"{step.name}.done").unlink(missing_ok=True)
            _run(step, records / f"{step.name}.log")
            (records / f"{step.name}.done").write_text(step.fingerprint)
    return python


def main(root: Path, arguments: list[str]) -> int:
    """`test` runs the tests, and `lint` installs the linters. Anything else is for `strata`."""
    extras = arguments[:1] if arguments[:1] in (["test"], ["lint"]) else []
    try:
        python = install(root, System.current(), extras)
    except (SetupError, OSError) as error:
        _say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("\nInterrupted. Run it again to go on from this step.")
        return 130
    if extras == ["lint"]:
        return 0
    if extras:
        os.chdir(root)
    command = [
        str(python),
        "-P",
        "-m",
        *(["pytest", *arguments[1:]] if extras else ["strata_cli", *(arguments or ["chat"])]),
    ]
    if sys.platform != "win32":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C reaches Strata as well, which decides what to do
    return subprocess.call(command)
