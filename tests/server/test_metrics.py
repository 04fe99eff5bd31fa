import logging

from strata_cli.base.expert_use import UNCOUNTED, ExpertUse
from strata_cli.engine.types.events import Finish, FinishReason, PrefixSource, Reuse
from strata_cli.server.metrics import Metrics


def test_the_log_and_the_metrics_say_where_a_prefix_came_from(caplog):
    metrics, reuse = Metrics(), Reuse(PrefixSource.DISK, 900, 3)
    with caplog.at_level(logging.INFO, "strata"):
        metrics.finished("chat", Finish(FinishReason.END_OF_TURN, prompt_tokens=2000, cached_tokens=800, reuse=reuse))
    assert caplog.messages[0].endswith("prefix=disk diverged_at_token=900 in_message=3")
    assert b'strata_reused_tokens_total{source="disk"} 800.0' in metrics.render(None, 0)


def test_a_figure_that_was_not_counted_is_absent():
    metrics = Metrics()
    metrics.finished("chat", Finish(FinishReason.END_OF_TURN, experts=UNCOUNTED))
    assert b"tier=" not in metrics.render(None, 0) and b"hit_rate" not in metrics.render(None, 0)
    metrics.finished("chat", Finish(FinishReason.END_OF_TURN, experts=ExpertUse(None, 6, 2), expert_hit_rate=0.75))
    shown = metrics.render(None, 0)
    assert b"\nstrata_expert_hit_rate 0.75" in shown and b'routes_total{tier="disk"} 2' in shown
    assert b'routes_total{tier="gpu"}' not in shown
