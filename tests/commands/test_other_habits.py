"""What users of other tools type, and completion in a shell."""

import os
import shlex
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from strata_cli.commands.main import app
from tests.support.other_tools import ollama_pull
from tests.support.program import STRATA


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("run llama3.2", "`strata chat MODEL`"),
        ("pull llama3.2", "`strata pack MODEL`"),
        ("list", "`strata models`"),
        ("ps", "`strata status`"),
        ("-m a.gguf", "`strata serve MODEL`"),
        ("serve --port 1 -m a.gguf", "`strata serve MODEL`"),
        ("chat -c --ctx-size=4096", "no --ctx-size.\nIts equivalent is --max-context"),
        ("serve -c 4096", "--max-context"),
        ("serve -ngl 99", "no -ngl.\nStrata places"),
        ("serve --pack folder", "makes its own pack"),
        ("serve --native a.gguf", "any shard"),
        ("serve --config a.json", "config.toml"),
        ("serve --prot 1", "Possible options"),
    ],
)
def test_another_tools_word_is_answered_with_ours(home, typed, ours):
    result = CliRunner().invoke(app, typed.split())
    assert result.exit_code == 2 and ours in result.output


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash and a POSIX system")
def test_bash_completes_commands_flags_and_models(home, tmp_path, monkeypatch):
    for name in ("HOME", "OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("grand/7b", "gr$(ab)/7b"):
        ollama_pull(tmp_path, name, model=b"GGUF")
    (program := tmp_path / "strata").write_text(f'#!/bin/sh\nexec {shlex.join(STRATA)} "$@"\n')
    program.chmod(0o755)
    script = f"""
        eval "$({program} completion bash)"
        offer() {{ COMP_WORDS=(strata "$@"); COMP_CWORD=$#; _strata_completion {program}; echo "${{COMPREPLY[@]}}"; }}
        offer models ren; offer serve --max-c; offer chat gr
    """
    offered = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert offered.splitlines() == ["rename", "--max-context", "granite grand:7b"]
