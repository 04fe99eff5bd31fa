"""What the tests of every platform need to set it up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.native import call
from tests.support.program import ROOT


def require_packages(*names):
    """Debian's packages. They are installed if this is root, and asked for otherwise."""
    if not shutil.which("dpkg"):
        pytest.fail("This platform is set up from Debian's packages, and this system has no dpkg.")
    missing = [
        name for name in names if subprocess.run(["dpkg", "-s", name], capture_output=True, check=False).returncode
    ]
    if missing and os.geteuid() != 0:
        pytest.fail(f"First run: sudo apt-get install {' '.join(missing)}")
    if missing:
        call("apt-get", "update")
        call("apt-get", "install", "--yes", "--no-install-recommends", *missing)


def copy_project(folder):
    """Makes `folder` a copy of the working tree, as after a `git pull`: a .venv and caches that are there stay.

    Every step of its set-up will run again.
    """
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    names = {name for name in listed if (ROOT / name).is_file()}
    record = folder / ".copied"
    for name in set(record.read_text().splitlines() if record.exists() else ()) - names:
        (folder / name).unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    record.write_text("\n".join(names))
    for step in folder.glob(".venv/setup/*.done"):
        if step.stem != "environment":
            step.unlink()
    return folder


def bare_path(folder):
    """Returns a PATH with only Python, and the two plain tools that the set-up needs."""
    folder.mkdir(exist_ok=True)
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    for name in ("dirname", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    return str(folder)
