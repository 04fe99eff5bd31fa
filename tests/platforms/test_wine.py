"""Strata on Windows, under Wine: from START-HERE.bat on a PC that has only Python, to the quick tests."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.platforms.tools import copy_project
from tests.platforms.wheels import served
from tests.platforms.windows_wheel import CXX_COMPILER, windows_index
from tests.platforms.wine import Wine, windows_path
from tests.support.native import build
from tests.support.program import Server, eventually

pytestmark = pytest.mark.timeout(3600)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class Pc:
    """Strata lies in a folder with a space and an accent in its name, as it may in a user's."""

    def __init__(self, wine, wheels):
        self.wine, self.folder = wine, wine.drive / "Zoë Lee/strata"
        self.home = wine.drive / "Zoë Lee/data"
        self._variables = {"STRATA_WHEELS": wheels, "STRATA_HOME": r"C:\Zoë Lee\data"}
        shutil.rmtree(self.home, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        copy_project(self.folder)

    def start_here(self, *arguments):
        command = ("cmd", "/c", r".\START-HERE.bat", *arguments)  # Wine would take the bare name for `start`
        return self.wine.succeeds(*command, cwd=self.folder, variables=self._variables)

    @contextmanager
    def serving(self, model, *flags):
        # The client is a Linux process, whose account Wine can't name. With a key, the prefix cache is shared anyway.
        self.start_here("serve", model, "--background", "--port", 0, "--api-key", "sesame", *flags)
        try:
            (path,) = self.home.glob("servers/*.json")
            record = json.loads(path.read_bytes())
            headers = {"Authorization": f"Bearer {record['api_key']}"}
            server = Server(SimpleNamespace(url=record["url"], headers=headers))
            with server.http:
                yield server
        finally:
            stopped = self.start_here("stop")
        assert "Stopped" in stopped.stdout and not list(self.home.glob("servers/*.json"))


@pytest.fixture(scope="module")
def pc(workshop):
    with Wine(workshop("wine")).running() as wine, served(windows_index(workshop("wine"))) as wheels:
        yield Pc(wine, wheels)


def test_the_first_command_sets_up_and_answers(pc):
    answer = pc.start_here("chat", SMOL, "-p", "What is the capital of France?", "--temperature", 0)
    assert "Paris" in answer.stdout
    assert (pc.folder / ".venv/Lib/site-packages/ziglang/zig.exe").exists(), "there is no other compiler"
    assert "AVX" in next(line for line in pc.start_here("doctor").stdout.splitlines() if "Kernels" in line)


def test_a_stop_saves_what_the_server_had_not_yet(pc):
    talk = list(range(1000, 1800))
    with pc.serving(SMOL) as server:
        server.ok("/v1/completions", prompt=talk[:720], max_tokens=1)
        eventually(lambda: list(pc.home.glob("prefix-cache/*.kv")))
        server.ok("/v1/completions", prompt=talk, max_tokens=1)  # too little growth for an idle server to save soon
    with pc.serving(SMOL) as server:
        usage = server.ok("/v1/completions", prompt=[*talk, 5], max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(talk)


def test_a_pack_that_is_served_is_removed_only_once_it_is_stopped(pc):
    name = pc.start_here("pack", SMOL).stdout.strip()
    with pc.serving(name), pytest.raises(AssertionError, match="strata stop"):
        pc.start_here("models", "remove", name)
    pc.start_here("models", "verify", name)
    pc.start_here("models", "remove", name)
    assert not list(pc.home.glob("packs/*/*.gguf")) and not list(pc.home.glob("prefix-cache/*"))


def test_a_tool_is_called_and_the_disk_tier_changes_nothing(pc, granite):
    def ask(*flags):
        with pc.serving(windows_path(granite), "--spec", 0, "--disk-cache-gib", 0, *flags) as server:
            messages = [{"role": "user", "content": "What is the weather in Paris?"}]
            tools = [{"type": "function", "function": WEATHER}]
            reply = server.ok("/v1/chat/completions", messages=messages, tools=tools, max_tokens=60, logprobs=True)
            text = server.ok("/v1/completions", prompt="A short history of the bicycle:", max_tokens=12, logprobs=1)
            call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
            return call, text["choices"], server.engine_status()["tiers"]["disk_misses"]

    (call, text, misses), (call_from_disk, text_from_disk, misses_from_disk) = ask(), ask("--ram-budget-gib", 0.5)
    assert call["name"] == "get_weather" and "Paris" in json.loads(call["arguments"])["city"]
    assert (call_from_disk, text_from_disk) == (call, text) and misses == 0 < misses_from_disk


def test_the_disk_tiers_own_tests_pass(pc, pytestconfig):
    """They read from several threads at once, and from a file that is cut short meanwhile."""
    pc.start_here("--version")
    target = ("-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", f"-DCMAKE_CXX_COMPILER={CXX_COMPILER}")
    options = ("-DSTRATA_TESTS=ON", "-DSTRATA_NATIVE=ON", "-DCMAKE_EXE_LINKER_FLAGS=-static")
    program = build(pytestconfig, "wine", "kernel_tests", *target, *options) / "tests/kernel_tests.exe"
    ggml = pc.folder / ".venv/Lib/site-packages/llama_cpp/lib"
    result = pc.wine.succeeds(program, "ggml.dll", "tiers", cwd=ggml)
    assert " 0 do not" in result.stdout


def test_the_quick_tests_pass(pc):
    print(pc.start_here("test", "--quick", "-q", "--tb=short").stdout.splitlines()[-1])
