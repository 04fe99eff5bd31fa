"""What is recorded of each request: a log line, metrics, and a short history. Never its text."""

import logging
import time
from collections import deque
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from strata_cli.base.json_values import Json
from strata_cli.engine.types.events import Finish, FinishReason, Reuse
from strata_cli.engine.types.messages import Status

log = logging.getLogger("strata")

_TOKEN_KINDS = ("prompt", "cached", "output", "reasoning", "drafted", "accepted")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


def _describe_experts(finish: Finish) -> str:
    """Only what was counted."""
    use, rate = finish.experts, finish.expert_hit_rate
    routes, moved = (
        {"gpu": use.gpu, "ram": use.ram, "disk": use.disk},
        {"to_gpu": use.gpu_bytes, "from_disk": use.disk_bytes},
    )
    return " ".join(
        [
            "n/a" if rate is None else f"{rate:.0%}",
            *(f"{tier}={count:.0f}" for tier, count in routes.items() if count is not None),
            *(f"{way}={size / 1e6:.1f}MB" for way, size in moved.items() if size is not None),
        ]
    )


def _describe_reuse(reuse: Reuse) -> str:
    fields = {"prefix": reuse.source, "diverged_at_token": reuse.diverged_at, "in_message": reuse.diverged_in}
    return "".join(f" {name}={value}" for name, value in fields.items() if value is not None)


class Metrics:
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
                ("prefix_ram_bytes", "prefix_cache_bytes", "RAM of offloaded conversations and checkpoints"),
                ("saved_bytes", "prefix_cache_disk_bytes", "Disk of saved conversations"),
                ("resident_bytes", "engine_resident_bytes", "Resident memory of the model's process"),
            )
        }
        self._routes = Counter(
            "strata_expert_routes", "Uses of experts, by where they were found", ["tier"], registry=registry
        )
        self._moved = Counter(
            "strata_expert_moved_bytes", "Experts read from disk, or cached on a GPU", ["tier"], registry=registry
        )
        self._reused = Counter(
            "strata_reused_tokens", "Prompt tokens that were not read again, by source", ["source"], registry=registry
        )
        self._hit_rate = Gauge("strata_expert_hit_rate", "Of the last reply", registry=None)
        self._shows_hit_rate = False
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
        if finish.reuse.source:
            self._reused.labels(finish.reuse.source).inc(finish.cached_tokens)
        self._count_experts(finish)
        speed = finish.tokens_per_second
        self.recent.append({**asdict(finish), "detail": None, "api": api, "time": time.time(), "speed": speed})
        log.info(
            "%s read=%d reused=%d wrote=%d speed=%.1ftok/s finish=%s expert_hits=%s%s%s",
            api,
            finish.prompt_tokens - finish.cached_tokens if finish.prompt_seconds else 0,
            finish.cached_tokens,
            finish.output_tokens,
            speed,
            finish.reason,
            _describe_experts(finish),
            _describe_reuse(finish.reuse),
            f" ({finish.detail})" if finish.reason is FinishReason.FAILED and not finish.refused else "",
        )

    def _count_experts(self, finish: Finish) -> None:
        """A figure that wasn't counted has no series."""
        experts, rate = finish.experts, finish.expert_hit_rate
        for counter, tier, count in (
            (self._routes, "gpu", experts.gpu),
            (self._routes, "ram", experts.ram),
            (self._routes, "disk", experts.disk),
            (self._moved, "gpu", experts.gpu_bytes),
            (self._moved, "disk", experts.disk_bytes),
        ):
            if count is not None:
                counter.labels(tier).inc(count)
        if (rate is not None) != self._shows_hit_rate:
            (self._registry.unregister if rate is None else self._registry.register)(self._hit_rate)
            self._shows_hit_rate = rate is not None
        self._hit_rate.set(rate or 0)

    def refused(self, path: str, status: int, code: str) -> None:
        self._refusals.labels(status).inc()
        log.info("%a refused status=%d code=%s", path[:80], status, code)

    def render(self, status: Status | None, restarts: int) -> bytes:
        for field, gauge in self._gauges.items():
            gauge.set(getattr(status, field, 0))
        self._restarts.set(restarts)
        return generate_latest(self._registry)
