"""A plan in words."""

from strata_cli.base.text import format_size
from strata_cli.planning.layout import Part, Plan


def _place(plan: Plan, place: str) -> str:
    sizes = {part: format_size(plan.places[place][part]) for part in Part if part in plan.places[place]}
    if place in plan.cache_in_compute:
        sizes[Part.EXPERT_CACHE] += f" of which a long prompt borrows {format_size(plan.cache_in_compute[place])}"
    listing = ", ".join(f"{part} {size}" for part, size in sizes.items())
    return f"{place}: {format_size(plan.total(place))} ({listing})"


def _bounded_cache(plan: Plan) -> str:
    cause = "The GPU's largest buffer is too small for a larger expert cache"
    count = len(plan.whole_layers)
    layers = "1 layer's" if count == 1 else f"{count} layers'"
    return f"{cause}, so the rest holds all of {layers} experts." if count else f"{cause}."


def describe_plan(plan: Plan) -> list[str]:
    settings = [
        f"Context {plan.context:,} tokens",
        f"prefill chunk {plan.prefill:,}",
        "1 thread" if plan.threads == 1 else f"{plan.threads} threads",
        "1 request at once" if plan.sequences == 1 else f"{plan.sequences} requests at once",
    ]
    if plan.expert_engine:
        settings.append(f"--pcie-frac {plan.pcie_frac:g}")
    if plan.pinned:
        settings.append(f"{len(plan.pinned_layers)} layers' experts in pinned memory")
    if plan.pinned_tier:
        settings.append(f"{format_size(plan.pinned_tier)} of experts in pinned memory")
    if plan.kv_in_ram:
        settings.append(f"{len(plan.kv_in_ram)} GPU layers' KV cache in RAM")
    lines = [*(_place(plan, place) for place in plan.places), ", ".join(settings)]
    if plan.is_cache_bounded:
        lines.append(_bounded_cache(plan))
    if plan.estimated:
        lines.append("This is an estimate from the model's header. llama.cpp gives the exact sizes at start.")
    return lines
