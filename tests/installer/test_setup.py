import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from strata_cli.installer import jobs, lean_pip, runner
from strata_cli.installer.hardware import SetupError, System
from strata_cli.installer.steps import Step
from tests.support.program import ROOT, is_gone
from tests.support.systems import system


@pytest.mark.slow
def test_pip_does_not_unpack_paths_that_windows_cannot_hold(tmp_path):
    """The package's build backend reports what was unpacked."""
    files = {
        "pyproject.toml": 'build-system = {requires = [], build-backend = "probe", backend-path = ["."]}',
        "probe.py": "import glob; raise SystemExit(f'FOUND {glob.glob(\"vendor/*/*\")}')",
        "vendor/llama.cpp/src/llama.cpp": "",
        "vendor/llama.cpp/ui/apps/deep.svelte": "",
    }
    with tarfile.open(tmp_path / "probe-1.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"probe-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    pip = [sys.executable, lean_pip.__file__, "wheel", "--no-index", "--no-build-isolation", "probe-1.tar.gz"]
    result = subprocess.run(pip, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "FOUND ['vendor/llama.cpp/src']" in result.stdout + result.stderr


@pytest.mark.parametrize(
    "files",
    [
        ["notes.txt"],
        ["pyvenv.cfg", "lib/python3.12/site-packages/torch-2.9.0.dist-info/RECORD"],
        ["conda-meta/history"],
    ],
)
def test_an_environment_of_the_users_is_left_as_it_is(tmp_path, files):
    for name in files:
        (tmp_path / ".venv" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / ".venv" / name).write_text("mine")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(SetupError, match="was not made by this set-up"):
        runner.install(tmp_path, system(tmp_path), [])
    assert set(tmp_path.rglob("*")) == before


def script(folder, name, code, **options):
    """In the code, `tell(x)` makes a file with the process's number, and `hear(x)` waits for it."""
    start = (
        f"import os, time; os.chdir({str(folder)!r})\n"
        "def tell(name): open(name + '.new', 'w').write(str(os.getpid())); os.rename(name + '.new', name)\n"
        "def hear(name):\n    while not os.path.exists(name): time.sleep(0.01)\n"
    )
    return Step(name, name, [sys.executable, "-c", start + code], None, System.current().environment, **options)


def test_steps_overlap_keep_their_order_and_never_wait_for_the_download(tmp_path):
    steps = [
        script(tmp_path, "last", "assert os.path.exists('built')", after=["build"]),
        script(tmp_path, "build", "hear('downloading'); tell('built')"),
        script(tmp_path, "model", "tell('downloading'); hear('never')", optional=True),
        script(tmp_path, "offline", "exit(1)", optional=True),
    ]
    jobs.run_steps(steps, tmp_path)
    assert {path.stem for path in tmp_path.glob("*.done")} == {"build", "last"}
    assert is_gone(int((tmp_path / "downloading").read_text()))


def test_a_failed_step_shows_its_progress_and_last_lines_and_stops_the_others(tmp_path, capsys):
    steps = [
        script(tmp_path, "build", "hear('other'); print('  [3/4] cc'); exit('no such header')"),
        script(tmp_path, "other", "tell('other'); hear('never')"),
    ]
    with pytest.raises(SetupError, match=r"no such header(.|\n)*build\.log"):
        jobs.run_steps(steps, tmp_path)
    assert "build 75%" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.done")) and is_gone(int((tmp_path / "other").read_text()))


@pytest.mark.skipif(sys.platform == "win32", reason="it is a shell script")
def test_without_python_the_script_names_the_fix(tmp_path):
    shutil.copy(ROOT / "setup.sh", tmp_path)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    result = subprocess.run(
        [tmp_path / "setup.sh"], env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "Python 3.11 or later" in result.stderr


def test_both_scripts_start_the_same_file():
    batch = (ROOT / "START-HERE.bat").read_bytes()
    assert rb"strata_cli\installer\start.py" in batch and batch.count(b"\n") == batch.count(b"\r\n")
    assert "strata_cli/installer/start.py" in (ROOT / "setup.sh").read_text()
