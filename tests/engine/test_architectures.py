"""Hybrid and sliding-window models, on tiny files with random weights."""

import numpy as np
import pytest

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.engine.speculative.policy import DraftPolicy
from strata_cli.packs import roles
from strata_cli.planning.plan import DISK, RAM, Part
from tests.support.engines import assert_same_until_a_near_tie, complete, load, run, spec_of, turn
from tests.support.logits import logits_of
from tests.support.rig import Rig
from tests.support.tiny import CHAIN, USED, write_tiny

TEXT = "Pack my box with five dozen liquor jugs, then judge my vow, sphinx of black quartz. "


@pytest.fixture(scope="module", params=["qwen4exp", "qwen35moe", "gpt-oss"])
def files(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("random"), request.param)


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.slow
def test_logits_agree_with_stock_ggml(files, batch):
    ours, counters, _ = logits_of(spec_of(files[0]), TEXT, batch)
    theirs = logits_of(spec_of(files[0], backend="ggml"), TEXT, batch)[0]
    assert counters["routes"] == len(ours) * 4 * USED, "every layer's experts ran on Strata's kernels"
    # A near-tie in a router can send one token elsewhere, so most positions must agree and not all.
    assert np.quantile(np.abs(ours - theirs).max(axis=1), 0.9) < 0.04 * ours.std()


@pytest.mark.slow
def test_the_disk_tier_gives_the_same_bits(files):
    spec = spec_of(files[0])
    tiered, counters, _ = logits_of(spec_of(files[0], ram_budget_gib=0.7 * spec.shape.expert_bytes / 2**30), TEXT, 3)
    assert counters["disk_misses"] > 32 and (tiered == logits_of(spec, TEXT, 3)[0]).all()


@pytest.mark.slow
def test_drafts_do_not_change_greedy_output(files):
    with load(files[0], spec=0) as model:
        plain = complete(model, TEXT, max_tokens=60)
        echo = [*model.engine.tokenize([TEXT]), *(score.piece[0] for score in plain.scores)] * 2
        plain = complete(model, echo[:-50], max_tokens=120)
    with load(files[0], mtp=files[1], spec_min_p=0) as model:
        drafted = complete(model, echo[:-50], max_tokens=120)
    assert drafted.finish.drafted_tokens > drafted.finish.accepted_tokens, "some drafts were rolled back"
    assert_same_until_a_near_tie(plain, drafted)


@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.slow
def test_a_second_turn_reuses_the_first_and_matches_a_cold_run(files, parallel):
    second = turn(TEXT * 2, "Not what the model said.", "Go on.", max_tokens=16, logprobs=5)
    with load(files[0], mtp=files[1]) as model:
        cold = run(model, model.prepare(second))
    with load(files[0], mtp=files[1], parallel=parallel) as model:
        first = run(model, model.prepare(turn(TEXT * 2, max_tokens=40)))
        run(model, model.prepare(turn("A side request, which comes in between.", max_tokens=4)))
        warm, again = (run(model, model.prepare(second)) for _ in range(2))
    assert cold.finish.cached_tokens == 0
    for reply, earlier in ((warm, first), (again, warm)):
        assert reply.finish.cached_tokens >= earlier.finish.prompt_tokens - 32  # a header, and a short last message
        assert_same_until_a_near_tie(cold, reply)
        assert reply.scores[0].logprob == pytest.approx(cold.scores[0].logprob, abs=0.03)


@pytest.mark.parametrize("trusts", ["hidden", "token"])
@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe"])
def test_the_mtp_head_drafts_what_it_should(tmp_path, architecture, trusts, monkeypatch):
    """The head is right only if it gets the hidden state, or the token, of exactly the right position."""
    monkeypatch.setattr(DraftPolicy, "note_step", lambda *_: None)  # a model this small gains no time by drafting
    path, head = write_tiny(tmp_path, architecture, chain=True, trusts=trusts)
    with Rig(path, mtp=head) as rig:
        replies = [rig.ask(CHAIN[start : start + 3], max_tokens=41) for start in (0, 10)]
        rig.finish()
    for start, reply in zip((3, 13), replies, strict=True):
        assert reply.text == CHAIN[start : start + 41]
        assert reply.finish.drafted_tokens == reply.finish.accepted_tokens == 30


def test_the_ngram_table_gives_the_same_from_ram_and_from_disk(tmp_path):
    path, replies = write_tiny(tmp_path, "qwen4exp")[0], []
    for setting, place in (("ram", RAM), ("disk", DISK)):
        with load(path, ple_io=setting, spec=0) as model:
            assert len(model.engine.spec.shards.paths) == 2 and model.engine.info.plan.size(Part.TABLE, place)
            replies.append(complete(model, TEXT, max_tokens=12).scores)
    assert replies[0] == replies[1]


def test_a_wrong_head_is_refused(tmp_path, smol):
    path, head = write_tiny(tmp_path, "qwen4exp")
    with pytest.raises(StrataError, match="has no MTP head"):
        load(path, mtp=smol)
    with pytest.raises(StrataError, match="another model"):
        load(smol, mtp=head)


def test_a_diffusion_model_loads_and_refuses_to_chat(tiny, monkeypatch):
    monkeypatch.setattr(roles, "_DIFFUSION", ("qwen35moe",))
    with load(tiny) as model:
        assert complete(model, "abc", max_tokens=3).finish.output_tokens == 3
        with pytest.raises(RequestError, match="is a diffusion model"):
            model.prepare(turn("Hello"))
