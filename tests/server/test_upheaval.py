"""The real program, while its packs, files and processes change under its requests."""

import itertools
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gguf
import psutil
import pytest

from strata_cli.base.progress import Reporter
from strata_cli.llama.parent.isolated import quantize
from strata_cli.packs.packer import Packer
from strata_cli.packs.store import Store
from tests.support.engines import complete, load
from tests.support.program import eventually, is_gone, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="a mapped file can't change there")]

PROMPT = "Pack my box with five dozen liquor jugs. " * 4 + "abc"
CAUSES = ("engine stopped", "has changed", "just changed", "changed during", "removed", "no longer there")


def edition(tiny, path, scale):
    """A copy whose scores show that it is this one."""
    shutil.copy(tiny, path)
    norm = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output_norm.weight")
    norm.data[:] *= scale
    norm.data.flush()
    with load(path) as model:
        return path, complete(model, PROMPT, max_tokens=1).scores[0].logprob


class Pack:
    """It has two editions, and each change puts the other in place."""

    def __init__(self, name, editions, folder):
        self.name, self._editions, self._folder = name, itertools.cycle(editions), folder
        self._numbers = itertools.count()
        self._make()

    def _next_file(self):
        source, self.score = next(self._editions)
        return shutil.copy(source, self._folder / f"{self.name}-{next(self._numbers)}.gguf")

    def _make(self):
        self.path, packer = self._next_file(), Packer(quantize, Reporter())
        packer.build(packer.find(str(self.path)), self.name)

    def overwrite(self):
        with self.path.open("r+b") as file:
            file.write(self._next_file().read_bytes())

    def replace(self):
        self._next_file().replace(self.path)

    def pack_again(self):
        Store().remove(self.name, Reporter())
        self._make()


def kill(server, module):
    for child in psutil.Process(server.record.pid).children():
        with suppress(psutil.Error):
            if child.cmdline()[-1:] == [f"strata_cli.engine.{module}"]:
                child.kill()


def ask(server, name):
    """The score of the first token, or None for an error that names its cause."""
    reply = server.post("/v1/completions", model=name, prompt=PROMPT, max_tokens=24, logprobs=1, ignore_eos=True)
    if reply.status_code == 200:
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"][0]
    assert any(cause in reply.json()["error"]["message"] for cause in CAUSES), reply.text
    return None


def is_among(score, scores):
    return any(score == pytest.approx(each, abs=0.05) for each in scores)


def test_every_200_is_from_the_pack_that_was_named_and_every_other_reply_says_why(home, tiny, tmp_path):
    editions = [edition(tiny, tmp_path / f"{scale}.gguf", scale) for scale in (0.02, 0.06, 0.1, 0.14)]
    assert all(abs(one[1] - other[1]) > 0.2 for one, other in itertools.combinations(editions, 2))
    packs, chance = [Pack("one", editions[:2], tmp_path), Pack("two", editions[2:], tmp_path)], random.Random(0)
    flags = ("--idle-unload", 1, "--max-context", 1024, "--disk-cache-gib", 1, "--threads", 1)
    with serving("one", *flags) as server, ThreadPoolExecutor(6) as pool:
        upheavals = [
            Pack.overwrite,
            Pack.replace,
            Pack.pack_again,
            lambda _: kill(server, "core"),
            lambda _: kill(server, "tokenizer"),
            lambda _: eventually(lambda: server.http.get("/health").json()["engine"] == "unloaded"),
        ]
        current = packs[0]
        for upheaval in chance.sample(upheavals * 2, 2 * len(upheavals)):
            before = {pack: pack.score for pack in packs}
            asked = [current] * 5 + [chance.choice(packs)]
            replies = [pool.submit(ask, server, pack.name) for pack in asked]
            time.sleep(chance.random() * 0.05)
            upheaval(current)
            for pack, reply in zip(asked, replies, strict=True):
                assert reply.result() is None or is_among(reply.result(), (before[pack], pack.score))
            current = asked[-1]
            score = ask(server, current.name) or ask(server, current.name)  # the first may find the engine dead
            assert is_among(score, [current.score])
        assert all(is_among(ask(server, pack.name), [pack.score]) for pack in packs)
        assert "Traceback" not in server.log()


def test_a_stop_during_an_idle_unload_saves_every_conversation_even_if_it_is_repeated(home, tiny):
    def reused(server, number):
        reply = server.ok("/v1/completions", prompt=f"{number:03} " * 100, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = ("--max-context", 1024, "--disk-cache-gib", 1, "--threads", 1)
    with serving(tiny, *flags, "--idle-unload", 1.5) as server:
        for number in range(8):
            reused(server, number)
        engine, process = server.engine_process(), psutil.Process(server.record.pid)
        engine.suspend()  # so that the unload is still under way when the stop comes
        eventually(lambda: "Unloading" in server.log())
        process.terminate()
        eventually(lambda: server.log().count("Unloading") > 1)
        process.terminate()
        engine.resume()
        eventually(lambda: is_gone(process.pid))
    with serving(tiny, *flags) as server:
        assert min(reused(server, number) for number in range(8)) > 300
