"""Checks that llama.cpp's cache is used. It passes by a layer that a GPU can't compute, and doesn't say so."""

from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.paging.expert_tiers import ExpertTiers
from strata_cli.planning.plan import RAM, Plan
from strata_cli.planning.shape import ModelShape


class UnusedCacheError(Exception):
    """No layer's experts were computed from the cache. The model should be loaded again without one."""


def check_cache_use(probe: Probe, tiers: ExpertTiers, shape: ModelShape, plan: Plan) -> str:
    """Returns a notice if the cache passes some layers by, and raises UnusedCacheError if it passes all.

    The probe's cache must upload every miss, so that the CPU computes no route of a layer that it serves.
    """
    tiers.restart_counting()
    probe.read(1)
    on_cpu = tiers.routing() or []
    on_gpus = [n for n, layer in enumerate(shape.layers) if layer.expert_bytes and plan.place_of(n) != RAM]
    cached = set(on_gpus) - plan.whole_layers
    passed_by = {number for number, routes in enumerate(on_cpu) if any(routes)} & cached
    if passed_by == cached:
        raise UnusedCacheError
    if passed_by:
        return f"llama.cpp's cache serves only {len(cached - passed_by)} of {len(cached)} layers on this GPU."
    return ""
