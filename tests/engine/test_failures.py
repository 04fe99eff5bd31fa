"""Replies that must not pass as good, and what becomes of their state."""

import time

import gguf
import numpy as np
import pytest

from strata_cli.base.sampling import Sampling
from strata_cli.engine.kv.deletion import forget_chat
from strata_cli.engine.kv.folder import cache_folder
from strata_cli.engine.types.events import FinishReason
from strata_cli.engine.types.request import CacheScope, Request
from tests.support.engines import assert_same_until_a_near_tie, complete, load
from tests.support.program import eventually
from tests.support.rig import Rig
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("home")

LONG = "Pack my box with five dozen liquor jugs. " * 8


def save(rig):
    list(rig.store.offloader.save_to_disk(thorough=True))
    assert rig.batcher.disk.wait(60)
    return list(cache_folder().iterdir())


def change(path, name, row, value):
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
    tensor.data[row] = value
    tensor.data.flush()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_scores_that_are_not_numbers_fail_every_kind_of_request_and_nothing_is_cached(tmp_path, value):
    path = write_tiny(tmp_path, "gpt-oss")[0]
    change(path, "output.weight", 200, value)
    kinds = [
        {"logprobs": None},
        {"logprobs": 3},
        {"sampling": Sampling(temperature=1, repeat_penalty=1.1)},
        {"grammar": "start: /[a-z]+/"},
        {"score_prompt": True, "max_tokens": 0},
        {"max_tokens": 0},
    ]
    with Rig(path, disk_cache_gib=1) as rig:
        replies = [rig.ask(LONG, **{"max_tokens": 5, **kind}) for kind in kinds]
        rig.finish()
        assert rig.store.cells_used == rig.store.offloader.ram_used == 0 and not save(rig)
    for reply in replies:
        assert reply.finish.reason is FinishReason.FAILED and not reply.text
        assert "NaN" in reply.finish.detail and "models verify" in reply.finish.detail


def test_a_nan_in_one_prompt_spoils_no_later_request(tmp_path):
    path = write_tiny(tmp_path, "gpt-oss")[0]
    change(path, "token_embd.weight", ord("!"), np.nan)
    with Rig(path) as rig:
        before = rig.finish(rig.ask(LONG[:100], max_tokens=8))
        assert rig.finish(rig.ask("!" * 200, max_tokens=8)).finish.reason is FinishReason.FAILED
        after = rig.finish(rig.ask(LONG[:100], max_tokens=8))
    assert after.finish.reason is FinishReason.MAX_TOKENS
    assert_same_until_a_near_tie(before, after)


def test_once_the_file_has_changed_no_reply_is_good_and_nothing_is_saved(tmp_path):
    path = write_tiny(tmp_path, "gpt-oss")[0]
    with Rig(path, disk_cache_gib=1) as rig:
        assert rig.finish(rig.ask(LONG, max_tokens=2)).finish.reason is FinishReason.MAX_TOKENS
        short, long = rig.ask("abc", max_tokens=2, streamed=False), rig.ask("klm", max_tokens=500)
        rig.step()
        change(path, "output_norm.weight", 0, 2)
        path.touch()  # a write through a mapping need not move the file's times at once
        rig.step()
        rig.batcher.tidy()
        later = rig.finish(rig.ask(LONG, max_tokens=2))
        assert not save(rig)
    for reply in (short, long, later):
        assert reply.finish.reason is FinishReason.FAILED and f"{path} has changed" in reply.finish.detail
    assert len(short.scores) == 1 and not later.text and long.finish.output_tokens < 500


@pytest.mark.parametrize("length", [64, 5000])
def test_a_prompt_that_the_real_context_cannot_hold_is_refused_at_once(tiny, length):
    with Rig(tiny, max_context=64) as rig:
        finish = rig.finish(rig.add(Request(prompt=[97] * length))).finish
    assert finish.refused and "context of 64" in finish.detail and not rig.batches


def test_the_time_in_the_queue_runs_from_receipt_to_admission(tiny, monkeypatch):
    with Rig(tiny, parallel=1, spec=0) as rig:
        monkeypatch.setattr(time, "perf_counter", lambda: 100 + len(rig.batches))  # a step takes a second
        first, second = rig.ask("abc", max_tokens=5), rig.ask("klm", max_tokens=5)
        rig.finish()
        rig.batcher.submit([(7, Request(prompt=[97]))], received_at=time.perf_counter() - 3)
        rig.batcher.cancel(frozenset({7}))
        ((_, [cancelled]),) = rig.batcher.take_events()
    assert (first.finish.queue_seconds, second.finish.queue_seconds, cancelled.queue_seconds) == (0, 5, 3)


@pytest.mark.slow
def test_a_running_engine_lets_go_of_a_deleted_chat_unasked(tiny):
    with load(tiny, disk_cache_gib=1) as model:
        complete(model, LONG, max_tokens=2, cache_scope=CacheScope(chat="secret"))
        eventually(lambda: list(cache_folder().glob("*.kv")))
        forget_chat("secret")
        eventually(lambda: model.engine.status().cells_used == 0)
        late = complete(model, LONG, max_tokens=2, cache_scope=CacheScope(chat="secret"))
    assert late.finish.cached_tokens == 0 and not list(cache_folder().iterdir())
