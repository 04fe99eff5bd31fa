"""Runs the set-up's steps side by side, and shows how far each has got."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from strata_cli.installer.hardware import SetupError
from strata_cli.installer.steps import Step

_PROGRESS = re.compile(rb"^ *\[(?:(\d+)/(\d+)| *(\d+)%)\]", re.MULTILINE)  # as Ninja and Make print it
_POLL_SECONDS = 0.2


class StepError(SetupError):
    def __init__(self, step: Step, log: Path) -> None:
        self.step = step
        last_lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-15:]
        quoted = "".join(f"  {line[:300]}\n" for line in last_lines)
        super().__init__(f"{step.description}: failed.\n{quoted}Its whole output is in {log}.")


def say(text: str, end: str = "\n") -> None:
    print("\r" + " " * _width() + "\r" + text if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)


def _width() -> int:
    return shutil.get_terminal_size().columns - 1


class _Job:
    def __init__(self, step: Step, records: Path) -> None:
        self.step = step
        self.percent: int | None = None
        self._log, self._record = records / f"{step.name}.log", records / f"{step.name}.done"
        self._bytes_seen = 0
        self._record.unlink(missing_ok=True)
        if step.description:
            say(step.description)
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**step.environment, "PYTHONUNBUFFERED": "1"},
                process_group=None if sys.platform == "win32" else 0,  # so that its compilers can be stopped with it
            )

    def follow(self) -> bool:
        """Takes in its latest output, and returns whether it is over. Raises StepError if it has failed."""
        status = self._process.poll()
        self._read_progress()
        if status and not self.step.optional:
            raise StepError(self.step, self._log)
        if status == 0 and not self.step.optional:
            self._record.write_text(self.step.fingerprint)
        return status is not None

    def _read_progress(self) -> None:
        with self._log.open("rb") as log:
            log.seek(self._bytes_seen)
            lines, newline, _ = log.read().rpartition(b"\n")
        self._bytes_seen += len(lines + newline)
        for done, total, percent in _PROGRESS.findall(lines)[-1:]:
            before, self.percent = self.percent, int(percent or 100 * int(done) // max(int(total), 1))
            if not sys.stderr.isatty() and (before is None or before // 10 != self.percent // 10):
                say(f"  {self}")

    def stop(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                command = ["taskkill", "/t", "/f", "/pid", str(self._process.pid)]
                subprocess.run(command, capture_output=True, check=False)
            else:
                os.killpg(self._process.pid, signal.SIGINT)  # on which pip removes its temporary folders
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def __str__(self) -> str:
        return self.step.name if self.percent is None else f"{self.step.name} {self.percent}%"


def run_steps(steps: Sequence[Step], records: Path) -> None:
    """Each step's output and fingerprint are left in `records`."""
    waiting, running, began = list(steps), list[_Job](), time.monotonic()
    try:
        while unfinished := {s.name for s in (*waiting, *(job.step for job in running)) if not s.optional}:
            for step in [step for step in waiting if unfinished.isdisjoint(step.after)]:
                waiting.remove(step)
                running.append(_Job(step, records))
            if sys.stderr.isatty():
                minutes, seconds = divmod(int(time.monotonic() - began), 60)
                say(f"  {minutes}:{seconds:02}  {', '.join(map(str, running))}"[: _width()], end="")
            time.sleep(_POLL_SECONDS)
            running = [job for job in running if not job.follow()]
    finally:
        for job in running:
            job.stop()
        say("", end="")
