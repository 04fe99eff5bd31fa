"""Estimates a token's time under a plan, from the bytes that it reads in each place: to show, and to compare plans."""

import math
from dataclasses import dataclass

from strata_cli.planning.layout import DISK, RAM, ExpertEngine, Part, Plan
from strata_cli.planning.machine import Machine
from strata_cli.planning.shape import ModelShape

# The shares of memory's measured speed that the CPU reaches. Experts are small matrices, dearer to unpack.
_DENSE_SHARE, _EXPERT_SHARE = 0.75, 0.6
_CPU_LAYER_SECONDS = 50e-6  # for attention, norms and the hand-over between threads
_DISK_WAIT_SHARE = 0.75  # of the time that reads take. The rest overlaps with computing.
_MOST_DISK_SHARE = 0.1  # of memory's speed. A layer's few reads can't keep a fast drive busy.
_SPREAD = 1.34  # each way from the middle, which leaves room to round within a factor of two

# Assumed, and never measured: a mid-range card.
GPU_BYTES_PER_SECOND = 300e9
_GPU_LAYER_SECONDS = 100e-6

_TYPICAL_MEMORY, _TYPICAL_DISK = 50e9, 2.5e9  # bytes a second, for comparing plans without measuring

# Tokens that a step yields with a draft head. They share one reading of the dense weights, but not of the experts.
# On a 12 GB card that makes the flagship 1.6 times as fast, which is the least that has been reported for its head.
_TOKENS_WITH_HEAD = 2.5


@dataclass(frozen=True)
class SpeedRange:
    """Tokens a second, for one reply at a short context, with no drafting."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g}–{self.high:g}"


def _rounded(value: float) -> float:
    """To two significant digits."""
    return round(value, 1 - math.floor(math.log10(value)))


def miss_rate(shape: ModelShape, cached_bytes: float) -> float:
    """The share of a token's experts that a cache of the recently used ones lacks.

    It fits published traces of Qwen3.8-Flash-Next, which miss 33% with 64 of 512 experts cached, and 19% with 128.
    """
    share = min(cached_bytes / shape.expert_bytes, 1)
    return (1 - share) * math.sqrt(shape.experts_used / max(share * shape.experts, shape.experts_used, 1))


def _expert_bytes_on_gpus(shape: ModelShape, plan: Plan, routed: float) -> float:
    if not plan.experts_on_host:
        return routed
    cache = plan.size(Part.EXPERT_CACHE)
    on_host = 1 - shape.expert_bytes_of(plan.whole_layers) / shape.expert_bytes  # the share of layers that it serves
    return routed * (1 - on_host * (miss_rate(shape, cache / on_host) if cache else 1))


def _expert_bytes_at_hand(shape: ModelShape, plan: Plan) -> int:
    """Those that need no read from disk. Beside Strata's GPU cache, RAM holds other experts than the cache does."""
    cached = plan.size(Part.EXPERT_CACHE) if plan.expert_engine is ExpertEngine.STRATA else 0
    return shape.expert_bytes - plan.size(Part.EXPERTS, DISK) + cached


def _token_seconds(
    shape: ModelShape, plan: Plan, machine: Machine, memory: float, disk: float | None, tokens_per_step: float = 1
) -> float:
    is_integrated = any(gpu.integrated for gpu in machine.gpus)
    gpu_speed = memory * _DENSE_SHARE if is_integrated else GPU_BYTES_PER_SECOND
    dense = [*(layer.dense_bytes for layer in shape.layers), shape.output_bytes or shape.embedding_bytes]
    seconds = 0.0
    for size, place in zip(dense, plan.layer_places, strict=True):
        if place == RAM:
            seconds += size / (memory * _DENSE_SHARE) + _CPU_LAYER_SECONDS
        else:
            seconds += size / gpu_speed + _GPU_LAYER_SECONDS
    seconds /= tokens_per_step
    if routed := shape.bytes_per_token - sum(dense):
        on_gpus = _expert_bytes_on_gpus(shape, plan, routed) if plan.gpu_layers else 0
        seconds += on_gpus / gpu_speed + (routed - on_gpus) / (memory * _EXPERT_SHARE)
        if disk:
            missed = routed * miss_rate(shape, _expert_bytes_at_hand(shape, plan))
            seconds += missed * max(_DISK_WAIT_SHARE / disk, 1 / (memory * _MOST_DISK_SHARE))
    return seconds


def estimate_speed(shape: ModelShape, plan: Plan, machine: Machine, memory: float, disk: float | None) -> SpeedRange:
    """`memory` and `disk` are in bytes a second. The disk's speed is needed only if experts stay there."""
    seconds = _token_seconds(shape, plan, machine, memory, disk)
    return SpeedRange(_rounded(1 / seconds / _SPREAD), _rounded(_SPREAD / seconds))


def typical_token_seconds(shape: ModelShape, plan: Plan, machine: Machine) -> float:
    """With a typical PC's memory and disk, and with drafting if the plan has a head."""
    tokens_per_step = _TOKENS_WITH_HEAD if plan.size(Part.DRAFT_HEAD) else 1
    return _token_seconds(shape, plan, machine, _TYPICAL_MEMORY, _TYPICAL_DISK, tokens_per_step)
