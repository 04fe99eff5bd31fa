"""What is recorded of each request: a log line, metrics, and a short history. Never its text."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric

from strata_cli.base.json_values import Json
from strata_cli.engine.encoder.client import Encoded
from strata_cli.engine.types.events import Finish, FinishReason, Reuse
from strata_cli.engine.types.messages import Status
from strata_cli.server.accounts import OWNER
from strata_cli.server.log_output import log
from strata_cli.server.request_queue import OpenRequest

_TOKEN_KINDS = ("prompt", "cached", "output", "reasoning", "drafted", "accepted")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_CUTS_SHOWN = 20
_REMEMBERED = 100  # replies, and as many refusals

# From these, one account could work out how much of another's prompt was cached.
_OWNERS_METRICS = (
    "strata_reused_tokens",
    "strata_kv_cache_tokens",
    "strata_prefix_cache_bytes",
    "strata_prefix_cache_disk_bytes",
    "strata_expert_routes",
    "strata_expert_moved_bytes",
)
_OWNERS_LABELS = ({"kind": "cached"}, {"phase": "prompt"})


def may_see(viewer: str, account: str) -> bool:
    """Whoever runs the server sees every account's requests, as they can in its log."""
    return viewer in (OWNER, account)


def _is_owners(labels: dict[str, str]) -> bool:
    return any(owners.items() <= labels.items() for owners in _OWNERS_LABELS)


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


def _describe_request(request: OpenRequest) -> Json:
    return {"api": request.api, "model": request.model, "time": time.time()}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._replies = Counter(
            "strata_replies", "Replies, by API and finish cause", ["api", "cause"], registry=registry
        )
        self._refusals = Counter("strata_refusals", "Requests refused, by HTTP status", ["status"], registry=registry)
        self._tokens = Counter("strata_tokens", "Tokens of finished replies, by kind", ["kind"], registry=registry)
        self._encoded = Counter(
            "strata_encoded_tokens", "Tokens that were embedded or reranked, by API", ["api"], registry=registry
        )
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
        self._recent_replies: deque[tuple[str, Json]] = deque(maxlen=_REMEMBERED)  # each with its account
        self._recent_refusals: deque[tuple[str, Json]] = deque(maxlen=_REMEMBERED)
        self._totals = dict.fromkeys(("replies", *_TOKEN_KINDS), 0)

    def recent_replies(self, viewer: str) -> list[Json]:
        return [entry for account, entry in self._recent_replies if may_see(viewer, account)]

    def recent_refusals(self, viewer: str) -> list[Json]:
        return [entry for account, entry in self._recent_refusals if may_see(viewer, account)]

    def totals(self, viewer: str) -> dict[str, int]:
        """Empty for any account but the owner's."""
        return dict(self._totals) if viewer == OWNER else {}

    def finished(self, request: OpenRequest, finish: Finish, waited: float) -> None:
        """`waited` is the seconds from the request's arrival until the engine began on this sequence."""
        self._replies.labels(request.api, finish.reason).inc()
        self._totals["replies"] += 1
        for kind in _TOKEN_KINDS:
            self._tokens.labels(kind).inc(count := getattr(finish, f"{kind}_tokens"))
            self._totals[kind] += count
        self._seconds.labels("queue").observe(waited)
        self._seconds.labels("prompt").observe(finish.prompt_seconds)
        self._seconds.labels("output").observe(finish.output_seconds)
        if finish.reuse.source:
            self._reused.labels(finish.reuse.source).inc(finish.cached_tokens)
        self._count_experts(finish)
        speed = finish.tokens_per_second
        entry = {**asdict(finish), **_describe_request(request), "detail": None, "speed": speed, "waited": waited}
        self._recent_replies.append((request.account, entry))
        log.info(
            "%s read=%d reused=%d wrote=%d speed=%.1ftok/s finish=%s model=%s waited=%.2fs expert_hits=%s%s%s",
            request.api,
            finish.prompt_tokens - finish.cached_tokens if finish.prompt_seconds else 0,
            finish.cached_tokens,
            finish.output_tokens,
            speed,
            finish.reason,
            request.model,
            waited,
            _describe_experts(finish),
            _describe_reuse(finish.reuse),
            f" ({finish.detail})" if finish.reason is FinishReason.FAILED and not finish.refused else "",
        )

    def encoded(self, request: OpenRequest, encoded: Encoded, seconds: float) -> None:
        self._encoded.labels(request.api).inc(encoded.tokens)
        facts = (request.api, len(encoded.rows), encoded.tokens, seconds, request.model)
        log.info("%s inputs=%d read=%d took=%.2fs model=%s", *facts)
        if encoded.cuts:
            shown = islice(encoded.cuts.items(), _CUTS_SHOWN)
            listing = ", ".join(f"input {index} from {whole:,} tokens to {kept:,}" for index, (whole, kept) in shown)
            log.warning(
                "%s cut %d of the inputs, as the request allowed: %s", request.model, len(encoded.cuts), listing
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

    def refused(self, request: OpenRequest, path: str, status: int, code: str) -> None:
        self._refusals.labels(status).inc()
        self._recent_refusals.append((request.account, {**_describe_request(request), "status": status, "code": code}))
        log.info("%a refused status=%d code=%s", path[:80], status, code)

    def families(self, status: Status | None, restarts: int, viewer: str) -> Iterator[Metric]:
        for field, gauge in self._gauges.items():
            gauge.set(getattr(status, field, 0))
        self._restarts.set(restarts)
        for family in self._registry.collect():
            if viewer == OWNER:
                yield family
            elif family.name not in _OWNERS_METRICS:
                family.samples = [sample for sample in family.samples if not _is_owners(sample.labels)]
                yield family
