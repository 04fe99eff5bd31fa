"""The engine's two processes: stalls, restarts and what reaches the log."""

import logging
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from strata_cli.base.errors import ContextOverflowError, RequestError
from strata_cli.engine import tokenizer_client
from strata_cli.engine.process import ModelChangedError
from strata_cli.engine.stream import EventStream
from strata_cli.engine.types.events import FinishReason, PrefixSource
from strata_cli.engine.types.request import Request
from tests.support.engines import assert_same_until_a_near_tie, complete, load, run, spec_of, turn
from tests.support.program import eventually, is_gone
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="it stops a process with a signal")
TEXT = "Pack my box with five dozen liquor jugs, then judge my vow, sphinx of black quartz. "


def tokenizer_process():
    return next(
        child for child in psutil.Process().children() if child.cmdline()[-1:] == ["strata_cli.engine.tokenizer"]
    )


@needs_signals
def test_a_stalled_engine_fails_its_requests_with_the_reason_and_is_replaced(tiny):
    with load(tiny, stall_timeout=8) as model:
        engine, pid = model.engine, model.engine.pid
        before = engine.status()
        psutil.Process(pid).send_signal(signal.SIGSTOP)
        # Far more than the pipe holds, so a send that could block would.
        streams = [EventStream(engine, Request(prompt=[5 + number % 50] * 1000)) for number in range(100)]
        streams[0].cancel()
        assert engine.status() == before and engine.tokenize(["abc"])
        eventually(lambda: engine.state == "stalled")
        endings = [list(stream)[-1] for stream in streams]
        assert {(each.reason, "stalled" in each.detail) for each in endings} == {(FinishReason.FAILED, True)}
        assert engine.state == "stopped" and eventually(lambda: is_gone(pid))
        assert complete(model, "abc", max_tokens=3).text == "def" and (engine.state, engine.restarts) == ("running", 1)


def test_a_tokenizer_that_dies_is_replaced_and_the_engine_is_untouched(tiny):
    with load(tiny) as model:
        tokens, pid = model.engine.tokenize(["abc"]), model.engine.pid
        tokenizer_process().kill()
        assert model.engine.tokenize(["abc"]) == tokens and model.engine.pid == pid
        with pytest.raises(RequestError, match="Token ids"):
            model.engine.detokenize([10**9])


@needs_signals
def test_a_hung_tokenizer_shows_in_the_state_and_its_replacement_answers_every_question(tiny, monkeypatch):
    monkeypatch.setattr(tokenizer_client, "UNRESPONSIVE_SECONDS", 1)
    with load(tiny) as model, ThreadPoolExecutor(8) as pool:
        engine, hung = model.engine, tokenizer_process()
        tokens = engine.tokenize(["abc"])
        hung.send_signal(signal.SIGSTOP)
        answers = [pool.submit(engine.tokenize, ["abc"]) for _ in range(8)]
        eventually(lambda: engine.state == "stalled")
        hung.kill()
        assert [answer.result() for answer in answers] == [tokens] * 8
        eventually(lambda: engine.state == "running")


def test_a_prompt_is_checked_against_the_context_of_the_engine_that_will_run_it(tiny):
    with load(tiny) as model:
        engine, request = model.engine, Request(prompt=[5] * 600, max_tokens=1)
        engine.check(request)
        engine.spec = replace(engine.spec, options=replace(engine.spec.options, max_context=512))
        psutil.Process(engine.pid).kill()
        eventually(lambda: engine.state == "stopped")
        with pytest.raises(ContextOverflowError, match="context of 512"):
            EventStream(engine, request)


@needs_signals
def test_a_reply_during_which_the_file_changes_fails_and_nothing_more_is_run_or_saved(tiny, tmp_path, home):
    path = Path(shutil.copy(tiny, tmp_path))
    with load(path, disk_cache_gib=1) as model:
        engine, process = model.engine, psutil.Process(model.engine.pid)
        request = Request(prompt=engine.tokenize([TEXT * 6]), max_tokens=2)
        process.suspend()
        stream = EventStream(engine, request)
        with path.open("r+b") as file:
            file.write(tiny.read_bytes())
        with suppress(psutil.NoSuchProcess):
            process.resume()
        finish = list(stream)[-1]
        assert finish.reason is FinishReason.FAILED and str(path) in finish.detail
        for work in (lambda: engine.tokenize(["abc"]), lambda: EventStream(engine, request)):
            with pytest.raises(ModelChangedError):
                work()
    assert not list(home.rglob("*.kv"))


def test_llama_cpps_warnings_reach_the_log(tiny, caplog):
    trained = spec_of(tiny).shape.trained_context
    with caplog.at_level(logging.WARNING, "strata"), load(tiny, rope_scale=4, max_context=2 * trained):
        assert any(record.getMessage().startswith("llama.cpp: ") for record in caplog.records)


@pytest.mark.parametrize("architecture", ["qwen4exp", "gpt-oss"])
def test_a_conversation_outlasts_a_restart_but_not_a_change_of_settings(tmp_path, home, architecture):
    path, head = write_tiny(tmp_path, architecture)
    options, first = {"disk_cache_gib": 1, "mtp": head}, turn(TEXT * 6, max_tokens=8)
    second = turn(TEXT * 6, "Not what the model said.", "Go on.", max_tokens=16, logprobs=5)
    with load(path, **options) as model:
        read = run(model, model.prepare(first)).finish.prompt_tokens
    with load(path, **options) as model:
        warm = run(model, model.prepare(second))
    with load(path, **options, rope_scale=1.0001) as model:
        cold = run(model, model.prepare(second))
    assert warm.finish.reuse.source is PrefixSource.DISK and warm.finish.cached_tokens >= read - 16
    assert cold.finish.cached_tokens == 0
    assert_same_until_a_near_tie(cold, warm)
    assert warm.scores[0].logprob == pytest.approx(cold.scores[0].logprob, abs=0.03)
