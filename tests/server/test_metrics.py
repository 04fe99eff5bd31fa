import logging

from strata_cli.base.expert_use import UNCOUNTED, ExpertUse
from strata_cli.engine.types.events import Finish, FinishReason, PrefixSource, Reuse
from strata_cli.server.accounts import OWNER
from strata_cli.server.metrics import Metrics
from strata_cli.server.request_queue import OpenRequest

CHAT = OpenRequest("chat", OWNER, "mine")


def shown(metrics):
    samples = (sample for family in metrics.families(None, 0, OWNER) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_the_log_and_the_metrics_say_where_a_prefix_came_from(caplog):
    metrics, reuse = Metrics(), Reuse(PrefixSource.DISK, 900, 3)
    with caplog.at_level(logging.INFO, "strata"):
        metrics.finished(CHAT, Finish(FinishReason.END_OF_TURN, prompt_tokens=2000, cached_tokens=800, reuse=reuse), 0)
    assert caplog.messages[0].endswith("prefix=disk diverged_at_token=900 in_message=3")
    assert shown(metrics)["strata_reused_tokens_total disk"] == 800


def test_the_log_names_the_model_and_the_wait_is_in_the_log_and_the_metrics(caplog):
    metrics = Metrics()
    with caplog.at_level(logging.INFO, "strata"):
        metrics.finished(CHAT, Finish(FinishReason.END_OF_TURN), 2.5)
    assert " model=mine waited=2.50s " in caplog.messages[0]
    assert shown(metrics)["strata_phase_seconds_sum queue"] == 2.5


def test_a_figure_that_was_not_counted_is_absent():
    metrics = Metrics()
    metrics.finished(CHAT, Finish(FinishReason.END_OF_TURN, experts=UNCOUNTED), 0)
    assert not [name for name in shown(metrics) if name.startswith("strata_expert")]
    metrics.finished(CHAT, Finish(FinishReason.END_OF_TURN, experts=ExpertUse(None, 6, 2), expert_hit_rate=0.75), 0)
    figures = shown(metrics)
    assert (figures["strata_expert_hit_rate"], figures["strata_expert_routes_total disk"]) == (0.75, 2)
    assert "strata_expert_routes_total gpu" not in figures
