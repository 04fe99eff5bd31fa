"""Each way that a draft head is published either drafts, or is skipped with the reason."""

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.engine.speculative.policy import DraftPolicy
from strata_cli.planning.plan import Part
from tests.support.engines import spec_of
from tests.support.rig import Rig
from tests.support.tiny import CHAIN, LAYERS
from tests.support.variants import BAILING, CACHES, write_gemma_head, write_tapping_head, write_variant


def writes_the_chain_without_a_head(path, **options):
    """Returns why the head was skipped."""
    with Rig(path, **options) as rig:
        reply = rig.finish(rig.ask(CHAIN[:3], max_tokens=8))
        info = rig.model.info()
    assert reply.text == CHAIN[3:11]
    assert not info.drafts_with_head and not info.plan.size(Part.DRAFT_HEAD)
    assert any(info.head_problem in notice for notice in info.notices)
    return info.head_problem


@pytest.mark.slow
def test_gemmas_head_drafts_from_the_models_own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "note_step", lambda *_: None)  # a model this small gains no time by drafting
    path = write_variant(tmp_path / "gemma.gguf", CACHES["sliding"], chain=True)
    with Rig(path, mtp=write_gemma_head(tmp_path / "head.gguf"), spec=3) as rig:
        replies = [rig.ask(CHAIN[start : start + 3], max_tokens=41) for start in (0, 10)]
        rig.finish()
        rig.evict_all()
        again = rig.finish(rig.ask(CHAIN[:44], max_tokens=9))
    for start, reply in zip((3, 13), replies, strict=True):
        assert reply.text == CHAIN[start : start + 41]
        assert reply.finish.drafted_tokens == reply.finish.accepted_tokens == 30
    assert again.text == CHAIN[44:53] and again.finish.cached_tokens > 40 and again.finish.accepted_tokens


@pytest.mark.slow
def test_gemmas_head_on_another_architecture_is_skipped(tmp_path):
    path = write_variant(tmp_path / "dense.gguf", CACHES["dense"], chain=True)
    assert "head.gguf can't be run" in writes_the_chain_without_a_head(
        path, mtp=write_gemma_head(tmp_path / "head.gguf")
    )


@pytest.mark.parametrize("family", [CACHES["latent"], BAILING], ids=lambda family: family.architecture)
def test_a_file_that_declares_a_head_and_lacks_it_loads(tmp_path, family):
    pattern = {"attention.sliding_window_pattern": [False] * (LAYERS + 1)}
    path = write_variant(tmp_path / "model.gguf", family, chain=True, declared=1, **pattern)
    assert "doesn't hold it" in writes_the_chain_without_a_head(path)


def test_a_last_layer_that_is_declared_a_head_and_is_none_is_not_run_as_one(tmp_path):
    path = write_variant(tmp_path / "model.gguf", CACHES["latent"], chain=True, nextn_predict_layers=1)
    assert "doesn't hold it" in writes_the_chain_without_a_head(path)


def test_a_head_that_llama_cpp_has_no_graph_for_is_skipped(tmp_path):
    path = write_variant(tmp_path / "model.gguf", BAILING, chain=True, declared=1, held=1)
    assert "no graph" in writes_the_chain_without_a_head(path)


@pytest.mark.slow
def test_a_head_that_makes_llama_cpp_abort_is_skipped(tmp_path):
    path = write_variant(tmp_path / "model.gguf", CACHES["latent"], chain=True, declared=2, held=2)
    assert "single MTP block" in writes_the_chain_without_a_head(path)


@pytest.mark.parametrize("architecture", ["eagle3", "dflash"])
def test_heads_that_tap_the_models_layers_are_skipped_and_are_no_model(tmp_path, tiny, architecture):
    head = write_tapping_head(tmp_path / "head.gguf", architecture)
    path = write_variant(tmp_path / "dense.gguf", CACHES["dense"], chain=True)
    assert "runs only MTP heads" in writes_the_chain_without_a_head(path, mtp=head)
    assert spec_of(tiny, mtp=head).shape.draft_layers, "a head inside the model's file is used instead"
    with pytest.raises(StrataError, match="draft head"):
        spec_of(head)
