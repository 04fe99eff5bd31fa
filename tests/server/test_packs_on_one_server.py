"""The real program with two small packs: one writes the alphabet, and the other doesn't."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.base.text import format_size
from strata_cli.clients.registry import running_servers
from strata_cli.clients.remote import load_model
from strata_cli.llama.parent.isolated import quantize
from strata_cli.packs.packer import Packer
from tests.support.program import eventually, fails, is_gone, serving, start, succeeds
from tests.support.tiny import CHATML, write_tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def packs(home, tiny, tmp_path):
    packer = Packer(quantize, Reporter())
    for name, path in (("letters", tiny), ("noise-1.5", write_tiny(tmp_path, "gpt-oss")[0])):
        packer.build(packer.find(str(path)), name)


def complete(server, name):
    return server.ok("/v1/completions", model=name, prompt="abc", max_tokens=6, ignore_eos=True)["choices"][0]["text"]


def test_two_packs_under_concurrent_requests_and_memory_after_a_quiet_time(packs):
    with serving("letters", "--idle-unload", 2, "--max-context", 512) as server, ThreadPoolExecutor(6) as pool:
        names = ["letters", "noise-1.5"] * 12
        for name, text in zip(names, pool.map(lambda name: complete(server, name), names), strict=True):
            assert (text == "defghi") == (name == "letters"), (name, text)
        complete(server, "noise-1.5")
        eventually(lambda: server.http.get("/health").json() == {"status": "ok", "engine": "unloaded"})
        assert not psutil.Process(server.record.pid).children()
        assert server.metrics()["strata_engine_resident_bytes"] == 0
        assert server.http.get("/props").json()["is_sleeping"]
        status = succeeds("status").stdout
        assert status.startswith("noise-1.5 at") and "state: unloaded" in status
        assert complete(server, "some-agents-model") != "defghi"


def test_each_pack_has_its_own_settings_and_props(packs, home, tmp_path):
    (tmp_path / "mine.jinja").write_text("{# mine #}" + CHATML)
    (home / "config.toml").write_text("top_k = 7\nmax_context = 512\n[packs.noise-1.5]\ntop_k = 1\nmax_context = 256")
    with serving("letters", "--temperature", 50, "--chat-template", tmp_path / "mine.jinja") as server:

        def facts(**query):
            props = server.http.get("/props", params=query).json()
            settings = props["default_generation_settings"]
            sampling = settings["params"]["temperature"], settings["params"]["top_k"]
            return props["model_alias"], settings["n_ctx"], *sampling, "mine" in props["chat_template"]

        def texts(**options):
            body = {"prompt": "abc", "max_tokens": 12, "n": 4, "seed": 1, "ignore_eos": True, **options}
            return {choice["text"] for choice in server.http.post("/v1/completions", json=body).json()["choices"]}

        assert facts() == ("letters", 512, 50, 7, True)
        assert len(texts(min_p=0, top_p=1)) > 1 and texts(temperature=0) == {"defghijklmno"}
        assert server.http.get("/props?model=noise-1.5&autoload=false").status_code == 400
        assert facts(model="noise-1.5") == ("noise-1.5", 256, 50, 1, False)
        assert load_model(server.record, "letters", 1024).context == running_servers()[0].context == 1024
        engine = server.engine_process()
        with pytest.raises(StrataError, match="was trained for a context of"):
            load_model(server.record, "letters", 2**24)
        (home / "packs/noise-1.5/pack.json").write_text("{")
        assert "damaged" in server.post("/v1/completions", model="noise-1.5", prompt="a").text
        assert not is_gone(engine.pid), "what can be refused beforehand doesn't cost the loaded model"


def test_a_file_that_was_moved_and_served_again_still_answers_to_its_old_name(home, tiny, tmp_path):
    old = Path(shutil.copy(tiny, tmp_path / "mine.gguf"))
    succeeds("pack", old)
    (tmp_path / "new").mkdir()
    with serving(old.rename(tmp_path / "new/mine.gguf")) as server:
        assert complete(server, "mine") == "defghi"
        assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == ["mine-2"]


def test_a_file_served_by_its_path_answers_to_its_own_name_only_while_that_names_pack_has_no_file(home, tiny, tmp_path):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
    old = write_tiny(tmp_path / "old", "qwen35moe")[0].rename(tmp_path / "old/mine.gguf")
    new = shutil.copy(tiny, tmp_path / "new/mine.gguf")
    succeeds("pack", old)
    with serving(new) as server:
        assert complete(server, "mine") != "defghi"
        away = old.rename(tmp_path / "away")
        assert complete(server, "mine-2") == "defghi"
        assert server.post("/v1/completions", model="mine", prompt="abc").status_code == 400, "nobody was told"
    with serving(new) as server:
        assert complete(server, "mine") == "defghi"
        assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == ["mine-2"]
        away.rename(old)
        assert complete(server, "mine") != "defghi"
    old.unlink()
    with serving("mine-2") as server:
        assert str(old) in server.post("/v1/completions", model="mine", prompt="abc").json()["error"]["message"]


def test_every_name_of_a_pack_gets_that_pack_and_one_that_has_gone_gets_no_other(packs, home, tiny):
    manifest = home / "packs/letters/pack.json"
    origin = {"source": "example/Letters-GGUF", "revision": "1" * 40, "quant": "Q8_0"}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | origin))
    with serving("noise-1.5") as server:
        for name in ("example/letters-gguf", "LETTERS", "letters:latest", "example/Letters-GGUF:Q8_0", "gpt-5"):
            assert complete(server, name) == "defghi"
        assert " model=letters " in server.log() and "gpt-5" not in server.log()
        shutil.rmtree(home / "packs/noise-1.5")
        succeeds("models", "remove", "letters")
        for name in ("letters", "example/Letters-GGUF", "example/Letters-GGUF:Q4_0", "noise-1.5", "granite", "gpt-5"):
            refusal = server.post("/v1/completions", model=name, prompt="abc")
            assert refusal.status_code == 404 and ("letters" if name == "gpt-5" else name) in refusal.text
        assert server.http.get("/v1/models").json()["data"] == []
        eventually(lambda: not psutil.Process(server.record.pid).children())


def test_logs_follows_a_foreground_server_to_its_end(home, tiny):
    assert "No server has run" in fails("logs")
    with start("serve", tiny, "--port", 0) as server:
        try:
            eventually(running_servers)
            with start("logs", "-f") as following:
                next(line for line in following.stdout if "Serving qwen35moe" in line)
                assert succeeds("chat", tiny, "-p", "Hi", "--max-tokens", 3, "--top-k", 1).stdout == "bcd\n"
                server.send_signal(signal.SIGINT)
                rest = following.stdout.read()
            assert (server.wait(60), following.returncode) == (0, 0) and "wrote=3" in rest
        finally:
            server.kill()
        assert "Loading qwen35moe" in server.stderr.read()
    assert succeeds("logs", "-n", 1).stdout.split()[2:] == ["Stopped"]


def test_show_describes_a_pack_and_clean_counts_what_it_deletes(packs, home):
    (home / "config.toml").write_text("[packs.letters]\ntemperature = 0.25")
    shown = succeeds("models", "show", "letters").stdout
    facts = ("qwen35moe,", "experts a layer", "hybrid", "million parameters", "Q8_0", "trained for", "Format:", "RAM: ")
    assert [fact for fact in (*facts, "temperature 0.25 (your settings)") if fact not in shown] == []
    assert "no pack called" in fails("models", "show", "nothing")
    with serving("letters", "--disk-cache-gib", 1) as server:
        assert server.record.saves_conversations
        server.ok("/v1/completions", prompt="abcdefghij" * 60, max_tokens=1)
        succeeds("stop")
    [saved] = (home / "prefix-cache").glob("*.kv")
    size = format_size(saved.stat().st_size)
    assert size in succeeds("models", "clean").stdout and not saved.exists()
    assert json.loads((home / "packs/letters/pack.json").read_text())["files"]
