"""Brings .venv up to date, showing progress on standard error, and then runs Strata from it."""

import errno
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from strata_cli.installer.attempts import Attempts
from strata_cli.installer.choice import choice_file
from strata_cli.installer.hardware import SetupError, System
from strata_cli.installer.jobs import say
from strata_cli.installer.steps import venv_python

_VENV_ENTRIES = {"bin", "Scripts", "include", "Include", "lib", "Lib", "lib64", ".gitignore", "setup"}
_SERVER_COMMANDS = (["stop"], ["status"], ["logs"])
_VENV_PACKAGES = {"pip", "setuptools", "wheel"}
_PYTHON_LINK = re.compile(r"python(3(\.\d+t?)?)?")
_FINGERPRINT = re.compile(rb"([0-9a-f]{64})?")  # what a step's record holds. The environment's is empty.


def _refuse_foreign_environment(venv: Path) -> None:
    """The set-up replaces packages and links, which it may do only in a new environment, or one that is Strata's."""
    if not venv.is_dir() or (venv / "setup" / "environment.done").exists():
        return
    found = (*venv.glob("lib/*/site-packages/*.dist-info"), *venv.glob("Lib/site-packages/*.dist-info"))
    others = {path.name.partition("-")[0].lower() for path in found} - _VENV_PACKAGES
    if "strata_cli" in others:
        return
    if not (venv / "pyvenv.cfg").exists():
        others |= set(os.listdir(venv)) - _VENV_ENTRIES
    if others:
        raise SetupError(
            f"{venv} was not made by this set-up, and holds things of its own, such as {min(others)}.\n"
            "Move it away and run this again, or install Strata into it with `pip install .`."
        )


@contextmanager
def _only_installer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        if sys.platform == "win32":
            import msvcrt

            while True:
                try:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    if error.errno != errno.EDEADLOCK:  # which only says that it has waited for ten seconds
                        raise
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make_environment(root: Path, python: Path) -> None:
    marker = root / ".venv" / "setup" / "environment.done"
    if python.exists() and marker.exists():
        return
    say("Making .venv")
    for stale in marker.parent.glob("*.done"):
        if _FINGERPRINT.fullmatch(stale.read_bytes()):
            stale.unlink()
    for link in python.parent.glob("python*"):  # they may point to a Python that has been removed
        if _PYTHON_LINK.fullmatch(link.name) and not link.exists():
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


def install(root: Path, system: System, extras: Sequence[str], arguments: Sequence[str] = ()) -> Path:
    """Returns the environment's Python. `arguments` are those that `strata` is about to be run with."""
    _refuse_foreign_environment(root / ".venv")
    python = venv_python(root, system)
    # These must work while a server runs, and on Windows it holds files that the set-up would replace.
    has_strata = choice_file(root).exists() or (root / ".venv" / "setup" / "kernels.done").exists()
    if arguments[:1] in _SERVER_COMMANDS and python.exists() and has_strata:
        return python
    with _only_installer(root / ".venv" / "setup"):
        attempts = Attempts(root, system, extras, arguments)
        if not attempts.is_up_to_date():
            _make_environment(root, python)
            attempts.run()
    return python


def main(root: Path, arguments: list[str]) -> int:
    """`test` runs the tests, and `lint` installs the linters. Anything else is for `strata`."""
    extras = arguments[:1] if arguments[:1] in (["test"], ["lint"]) else []
    arguments = arguments or ["chat"]
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)  # so that the builds are stopped as well
    try:
        python = install(root, System.current(), extras, () if extras else arguments)
    except (SetupError, OSError) as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        say("\nInterrupted. Run it again to go on from this step.")
        return 130
    if extras == ["lint"]:
        return 0
    if extras:
        os.chdir(root)
    command = [str(python), "-P", "-m", *(["pytest", *arguments[1:]] if extras else ["strata_cli", *arguments])]
    if sys.platform != "win32":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C reaches Strata as well, which decides what to do
    return subprocess.call(command)
