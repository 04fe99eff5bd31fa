import json
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import strata_cli
from strata_cli import FinishReason, StrataError
from tests.support.program import ROOT, eventually, fails, is_gone, serving, start, succeeds
from tests.support.rpc_device import rpc_device
from tests.support.tiny import CHAIN


def test_with_no_model_the_starter_answers_on_stratas_kernels(granite):
    home = granite.parents[2]
    (home / "pack-history.json").unlink(missing_ok=True)
    result = succeeds(
        "chat",
        "-p",
        "What is the capital of France?",
        "--temperature",
        0,
        "--max-tokens",
        30,
        env={"STRATA_HOME": str(home)},
    )
    assert "Paris" in result.stdout and "Paris" not in result.stderr
    assert "Experts on the CPU: Strata's backend" in result.stderr and "tok/s" not in result.stdout


def test_piped_text_joins_the_prompt_and_the_last_model_is_remembered(home, smol):
    succeeds("chat", smol, "-p", "Hi", "--max-tokens", 1)
    result = succeeds(
        "chat",
        "-p",
        "What is the dog's name?",
        "--temperature",
        0,
        "--max-tokens",
        20,
        stdin="\ufeffMy dog is called Biscuit.\r\n",
    )
    assert "Biscuit" in result.stdout and not (home / "chats.sqlite").exists()


def test_continue_works_in_a_pipe(home, smol):
    succeeds("chat", smol, "-c", "-p", "My dog is called Biscuit.", "--max-tokens", 12, "--temperature", 0)
    assert "Biscuit" in succeeds("chat", "-c", "-p", "What is my dog called?", "--max-tokens", 20).stdout


@pytest.mark.slow
def test_bad_input_gives_a_short_error(home, tiny, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-1000])
    (tmp_path / "text.gguf").write_text("hello")
    (tmp_path / "odd.gguf").write_bytes(tiny.read_bytes().replace(b"qwen35moe", b"qwen99moe"))
    cases = {
        "none.gguf": "no file or folder",
        "cut.gguf": "truncated",
        "text.gguf": "not a GGUF",
        "odd.gguf": "unknown model architecture",
    }
    for name, words in cases.items():
        assert words in fails("chat", tmp_path / name, "-p", "Hi")
    assert "raise --max-context" in fails("chat", tiny, "--max-context", 64, "-p", "word " * 64)
    assert "no prompt" in fails("chat", tiny)
    assert "--threads can't be 'many'" in fails("chat", tiny, "-p", "Hi", "--threads", "many")
    assert "temperature must be" in fails("chat", tiny, "-p", "Hi", "--temperature", -1)
    assert "Can't read" in fails("chat", tiny, "-p", "Hi", "--chat-template", tmp_path / "none")
    assert "STRATA_HOME" in fails("pack", tiny, env={"STRATA_HOME": str(tiny / "below")})


@pytest.mark.parametrize("how", ["interrupt", "kill the program", "kill the engine", "close the pipe"])
def test_however_it_ends_no_process_is_left(smol, how):
    process = start("chat", smol, "-p", "Write a very long story.", "--temperature", 0)
    process.stdout.read(1)
    children = psutil.Process(process.pid).children()
    (engine,) = (child for child in children if "strata_cli.engine.core" in child.cmdline())
    endings = {
        "interrupt": lambda: process.send_signal(signal.SIGINT),
        "kill the program": process.kill,
        "kill the engine": engine.kill,
    }
    endings.get(how, process.stdout.close)()
    assert process.wait(10) != 0
    errors = process.stderr.read()
    assert "Traceback" not in errors and ("The engine stopped" in errors) == (how == "kill the engine")
    eventually(lambda: all(is_gone(child.pid) for child in children))


def test_kernels_that_cannot_load_are_explained_and_done_without(tiny, tmp_path):
    package = shutil.copytree(ROOT / "strata_cli", tmp_path / "strata_cli")
    (package / "llama/strata_kernels.so").write_text("not a library")
    # Takes an editable install's import hook away, in the engine's process too, so that this copy is the one used.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]"
    )
    result = succeeds(
        "chat", tiny, "-p", "Hi", "--max-tokens", 5, "--temperature", 0, env={"PYTHONPATH": str(tmp_path)}
    )
    assert result.stdout == CHAIN[1:6] + "\n"
    assert (
        "Strata's kernels can't be used" in result.stderr
        and ("WinError" if sys.platform == "win32" else "strata_kernels.so") in result.stderr
        and "ggml's backend" in result.stderr
    )


@pytest.mark.slow
def test_a_gpu_with_no_room_is_mentioned(home, tiny):
    with rpc_device() as (endpoint, _):
        command = ("chat", tiny, "-p", "Hi", "--max-tokens", 1, "--rpc", endpoint)
        assert "too little free VRAM" not in succeeds(*command).stderr
        assert succeeds(*command, "--vram-reserve-mib", 10**8).stderr.count("RPC0 has too little free VRAM") == 1


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "strata_cli", "--help"], capture_output=True, text=True, check=True
    )
    assert "serve" in result.stdout
    assert not {line.split("|")[-1].strip() for line in result.stderr.splitlines()} & {
        "llama_cpp",
        "textual",
        "numpy",
        "pydantic",
    }


@pytest.mark.slow
def test_doctor_reports_and_keeps_secrets(home, tiny):
    succeeds("chat", tiny, "-p", "Hi", "--max-tokens", 1)
    report = succeeds("doctor", env={"STRATA_API_KEY": "sesame"}).stdout
    assert (
        all(word in report for word in ("0.3.38", "Kernels:", "qwen35moe", "Plan:", "api_key = (set)"))
        and "sesame" not in report
    )


def test_bench_measures_both_backends(smol):
    results = json.loads(
        succeeds("bench", smol, "--rounds", 1, "--only", "prefill,first,code", "--max-context", 1024, "--json").stdout
    )
    assert [row["name"] for row in results["workloads"]] == [
        "prefill",
        "first token, cold",
        "first token, cached",
        "code edit",
    ]
    assert all(row[side]["median"] > 0 for row in results["workloads"] for side in ("strata", "other"))
    assert (
        results["alternating"]
        and all(results["peak_memory"].values())
        and results["hardware"]["memory_bytes_per_second"] > 0
    )


@pytest.mark.slow
def test_bench_against_a_server_prints_a_table(tiny):
    with serving(tiny) as server:
        table = succeeds(
            "bench", tiny, "--against", f"{server.url}/v1", "--rounds", 1, "--only", "decode,parallel"
        ).stdout
    assert all(word in table for word in ("parallel, 4 streams", "█", "Memory reads", "Expert hit rate"))
    assert "needs a running" in fails("bench", tiny, "--against", server.url)


def test_the_python_api(tiny):
    with strata_cli.open_model(tiny, max_context=256) as model:
        replies = model.generate_many(
            ["abc", [ord("x")], [{"role": "user", "content": "Hi"}]], max_tokens=4, stop="f", temperature=0
        )
        assert [(reply.text, reply.finish.reason, reply.finish.detail) for reply in replies] == [
            ("de", FinishReason.STOP_STRING, "f"),
            ("yzAB", FinishReason.MAX_TOKENS, None),
            ("bcde", FinishReason.MAX_TOKENS, None),
        ]
        with model.stream("abc", temperature=0) as stream:
            for piece in stream:
                if piece == "g":
                    stream.stop(FinishReason.TOOL_CALLS, "mine")
        reply = stream.result()
        assert (reply.text, reply.finish.reason, reply.finish.detail) == ("defg", FinishReason.TOOL_CALLS, "mine")
        with pytest.raises(StrataError, match="context of 256"):
            model.generate("a" * 256)
    with pytest.raises(StrataError, match="closed"):
        model.generate("a")
    with pytest.raises(StrataError, match="Did you mean max_context"):
        strata_cli.open_model(tiny, maxcontext=1)
