"""What is recorded of each request: a log line, metrics, and a short history. Never its text."""

import logging
import time
from collections import deque
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from strata_cli.chat.conversation import Json
from strata_cli.engine.types.events import Finish, FinishReason
from strata_cli.engine.types.messages import Status

log = logging.getLogger("strata")

_TOKEN_KINDS = ("prompt", "cached", "output", "reasoning", "drafted", "accepted")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


def _describe_experts(finish: Finish) -> str:
    if finish.expert_hit_rate is None:
        return "n/a"
    use = finish.experts
    return (
        f"{finish.expert_hit_rate:.0%} gpu={use.gpu:.0f} ram={use.ram:.0f} disk={use.disk:.0f}"
        f" to_gpu={use.gpu_bytes / 1e6:.1f}MB from_disk={use.disk_bytes / 1e6:.1f}MB"
    )


class Ledger:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._replies = Counter(
            "strata_replies", "Replies, by API and finish cause", ["api", "cause"], registry=registry
        )
        self._refusals = Counter("strata_refusals", "Requests refused, by HTTP status", ["status"], registry=registry)
        self._tokens = Counter("strata_tokens", "Tokens of finished replies, by kind", ["kind"], registry=registry)
        self._seconds = Histogram(
            "strata_phase_seconds", "Time per reply", ["phase"], buckets=_SECONDS, registry=registry
        )
        self._gauges = {
            field: Gauge(f"strata_{name}", about, registry=registry)
            for field, name, about in (
                ("running", "requests_running", "Sequences being generated"),
                ("waiting", "requests_waiting", "Sequences in the queue"),
                ("cells_used", "kv_cache_tokens", "Tokens in the KV cache"),
                ("parked_bytes", "prefix_cache_bytes", "RAM of parked conversations and checkpoints"),
                ("resident_bytes", "engine_resident_bytes", "Resident memory of the model's process"),
            )
        }
        self._routes = Counter(
            "strata_expert_routes", "Uses of experts, by where they were found", ["tier"], registry=registry
        )
        self._moved = Counter(
            "strata_expert_moved_bytes", "Experts read from disk, or cached on a GPU", ["tier"], registry=registry
        )
        self._hit_rate = Gauge("strata_expert_hit_rate", "Of the last reply", registry=registry)
        self._restarts = Gauge(
            "strata_engine_restarts", "Times that the model's process was restarted", registry=registry
        )
        self.recent: deque[Json] = deque(maxlen=100)
        self.totals = dict.fromkeys(("replies", *_TOKEN_KINDS), 0)

    def finished(self, api: str, finish: Finish) -> None:
        self._replies.labels(api, finish.reason).inc()
        self.totals["replies"] += 1
        for kind in _TOKEN_KINDS:
            self._tokens.labels(kind).inc(count := getattr(finish, f"{kind}_tokens"))
            self.totals[kind] += count
        self._seconds.labels("prompt").observe(finish.prompt_seconds)
        self._seconds.labels("output").observe(finish.output_seconds)
        experts = finish.experts
        for tier, routes in (("gpu", experts.gpu), ("ram", experts.ram), ("disk", experts.disk)):
            self._routes.labels(tier).inc(routes)
        for tier, size in (("gpu", experts.gpu_bytes), ("disk", experts.disk_bytes)):
            self._moved.labels(tier).inc(size)
        if finish.expert_hit_rate is not None:
            self._hit_rate.set(finish.expert_hit_rate)
        speed = finish.tokens_per_second
        self.recent.append({**asdict(finish), "detail": None, "api": api, "time": time.time(), "speed": speed})
        log.info(
            "%s read=%d reused=%d wrote=%d speed=%.1ftok/s finish=%s expert_hits=%s%s",
            api,
            finish.prompt_tokens - finish.cached_tokens if finish.prompt_seconds else 0,
            finish.cached_tokens,
            finish.output_tokens,
            speed,
            finish.reason,
            _describe_experts(finish),
            f" ({finish.detail})" if finish.reason is FinishReason.FAILED and not finish.refused else "",
        )

    def refused(self, path: str, status: int, code: str) -> None:
        self._refusals.labels(status).inc()
        log.info("%a refused status=%d code=%s", path[:80], status, code)

    def metrics(self, status: Status | None, restarts: int) -> bytes:
        for field, gauge in self._gauges.items():
            gauge.set(getattr(status, field, 0))
        self._restarts.set(restarts)
        return generate_latest(self._registry)
