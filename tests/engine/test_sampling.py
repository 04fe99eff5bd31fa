"""llama.cpp's samplers on a loaded die, and the ends that a request sets by token."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from strata_cli.base.sampling import Sampling, Stage
from strata_cli.engine.output.stops import StopMatcher
from strata_cli.engine.types.events import FinishReason
from strata_cli.llama.sampler import Sampler
from strata_cli.llama.sampler_chain import ChainPlan, VocabularySamplers
from tests.support.engines import GREEDY, turn
from tests.support.rig import Rig
from tests.support.tiny import CHAIN

ODDS = dict(zip(b"abcdefg", (0.4, 0.25, 0.15, 0.08, 0.05, 0.04, 0.03), strict=True))
OPEN = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, repeat_penalty=1, seed=7)


@pytest.fixture(scope="module")
def model(tiny):
    with Rig(tiny) as rig:
        yield rig.model


@pytest.fixture
def throw(model):
    logits = np.zeros(model.vocabulary.size, np.float32)
    logits[list(ODDS)] = 24 + np.log(list(ODDS.values()))

    def throw(count=400, prompt=b"", **options):
        sampling = replace(OPEN, **options).within(1024)
        sampler, tokens = Sampler(sampling, logits.size, list(prompt), model.kernels, model.samplers), []
        for _ in range(count):
            tokens.append(sampler.sample(logits))
            sampler.accept(tokens[-1])
        sampler.close()
        return bytes(tokens).decode()

    throw.spread = float(logits.std())
    return throw


@pytest.mark.parametrize(
    ("options", "faces"),
    [
        ({}, "abcdefg"),
        ({"xtc_probability": 1}, "cdefg"),
        ({"xtc_probability": 1, "temperature": 0}, "c"),
        ({"typical_p": 0.35}, "bc"),
        ({"top_p": 0.1, "min_keep": 3}, "abc"),
        ({"temperature": 0.25, "min_p": 0.3}, "abc"),
        ({"temperature": 0.25, "min_p": 0.3, "samplers": (Stage.TEMPERATURE, Stage.MIN_P)}, "a"),
        ({"top_k": 1, "samplers": (Stage.TEMPERATURE,)}, "abcdefg"),
        ({"top_k": 2, "temperature": 0, "dynatemp_range": 1}, "ab"),
        ({"mirostat": 1, "temperature": 0}, "a"),
        ({"top_k": 2, "samplers": (Stage.TOP_K, Stage.INFILL)}, "ab"),
    ],
)
def test_each_sampler_leaves_the_right_tokens(throw, options, faces):
    assert set(throw(**options)) == set(faces)


def test_top_n_sigma_measures_the_whole_vocabulary_even_before_a_top_k(throw):
    assert set(throw(top_n_sigma=0.72 / throw.spread, top_k=5)) == set("ab")  # b is 0.47 below a, and c 0.98


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_follows_its_target(throw, version):
    assert throw(mirostat=version, mirostat_tau=0.3).count("a") > 320
    assert 100 < throw(mirostat=version, mirostat_tau=8).count("a") < 300


def test_a_sampler_that_leaves_dead_candidates_does_not_upset_typical_p(throw):
    assert set(throw(typical_p=0.5, top_n_sigma=5)) == set(throw(typical_p=0.5)) == set("abc")


def test_a_dynamic_temperature_near_zero_picks_the_best(throw):
    for exponent in (5, 20, 50, 100):
        assert throw(20, dynatemp_range=1, dynatemp_exponent=exponent, logit_bias={ord("a"): 12}) == "a" * 20


def test_infill_never_gets_the_whole_vocabulary(model):
    from strata_cli.llama.library import llama

    samplers = model.samplers.infill()
    assert [llama.llama_sampler_name(each) for each in samplers] == [b"top-k", b"infill"]
    for each in samplers:
        llama.llama_sampler_free(each)


def test_adaptive_p_prefers_tokens_whose_odds_are_near_its_target(throw):
    counts = Counter(throw(adaptive_target=0.05, min_p=0.01))
    assert counts["e"] > counts["a"]


def test_dry_breaks_runs_in_the_reply_and_from_the_prompt_but_not_at_a_breaker(throw):
    dry = {"temperature": 0, "dry_multiplier": 5, "dry_penalty_last_n": -1}
    text = throw(40, **dry)
    assert "aa" in text and len({text[start : start + 4] for start in range(37)}) == 37
    assert (throw(1, b"xya.xy", **dry), throw(1, b"xya.xy", **dry | {"dry_penalty_last_n": 4})) == ("b", "a")
    assert throw(9, dry_sequence_breakers=("a",), **dry) == "a" * 9


def test_requests_with_the_same_dry_settings_scan_the_vocabulary_once(model, monkeypatch):
    made, scans = VocabularySamplers(model.vocabulary), []
    monkeypatch.setattr(made, "_make_dry", lambda *settings: scans.append(settings))
    for seed in range(50):
        ChainPlan(replace(OPEN, dry_multiplier=1, seed=seed), model.vocabulary.size, made)
    made.dry(replace(OPEN, dry_multiplier=2)).result()
    assert len(scans) == 2


@pytest.mark.parametrize(("window", "text"), [(0, "aaaaaaaaa"), (3, "abcdabcda"), (-1, "abcdefgaa")])
def test_the_repeat_penalty_looks_as_far_back_as_asked(throw, window, text):
    assert throw(9, temperature=0, repeat_penalty=2, repeat_last_n=window) == text


def test_a_stop_token_ends_the_reply_and_is_not_sent(tiny):
    with Rig(tiny) as rig:
        reply = rig.finish(rig.ask(CHAIN[:3], stop_tokens=rig.encode(CHAIN[6]), ignore_eos=False, max_tokens=20))
    assert (reply.text, reply.finish.reason, reply.finish.output_tokens) == (CHAIN[3:6], FinishReason.END_OF_TURN, 4)


def test_nothing_but_the_cap_ends_a_reply_before_min_tokens(tiny):
    with Rig(tiny) as rig:
        eager = replace(GREEDY, logit_bias={rig.model.vocabulary.eos: 100})
        ended = rig.finish(rig.ask(CHAIN[:3], sampling=eager, ignore_eos=False, min_tokens=5))
        capped = rig.finish(rig.ask(CHAIN[:3], sampling=eager, ignore_eos=False, min_tokens=5, max_tokens=2))
        stopped = rig.finish(rig.ask(CHAIN[:3], stops=[CHAIN[4], CHAIN[7:9]], min_tokens=5))
    assert (ended.text, ended.finish.reason) == (CHAIN[3:8], FinishReason.END_OF_TURN)
    assert (capped.text, capped.finish.reason) == (CHAIN[3:5], FinishReason.MAX_TOKENS)
    assert (stopped.text, stopped.finish.detail) == (CHAIN[3:7], CHAIN[7:9])


def test_min_tokens_does_not_bar_a_stop_token_from_the_thinking(tiny):
    with Rig(tiny) as rig:
        [token] = rig.encode("z")
        eager = replace(GREEDY, logit_bias={token: 100})
        reply = rig.chat(turn("Hello", sampling=eager, stop_tokens=[token], min_tokens=8, max_tokens=4))
    assert reply.reasoning == "zzzz"


def test_a_stop_that_was_passed_over_does_not_match_later_from_the_held_text():
    matcher = StopMatcher(["ab"])
    assert matcher.feed("xab", may_match=False) + matcher.feed("y") == "xaby" and matcher.matched is None
