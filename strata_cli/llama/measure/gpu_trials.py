"""What `strata bench` has a child process do with a GPU."""

import os
import statistics
from dataclasses import replace
from typing import Any

from strata_cli.base.errors import StrataError
from strata_cli.llama.gpu.self_check import logits_by_kind
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.model import Model
from strata_cli.llama.parent.gpu_records import Calibration
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.spec import ModelSpec


def calibrate(spec: ModelSpec) -> tuple[Calibration, tuple[str, ...]]:
    """Also returns the notices of the start."""
    options = replace(spec.options, expert_engine="auto", pcie_frac=None)
    model = Model(replace(spec, options=options), lambda _: None, recalibrate=True)
    if not model.gpu_start.calibration:
        raise StrataError("There is nothing to calibrate: this model uses no GPU expert cache here.")
    return model.gpu_start.calibration, model.info().notices


def measure(spec: ModelSpec) -> dict[str, Any]:
    """One engine's logits and speeds, on a model in a folder of its own."""
    os.environ["STRATA_HOME"] = str(spec.folder)  # so that nothing is remembered, or recalled
    model, prefill = Model(spec, lambda _: None), spec.options.prefill or 512
    probe = Probe(model.context, model.tiers, model.vocabulary)
    logits = logits_by_kind(probe)
    probe.time_counting(prefill)
    logits["what follows a long prompt"] = probe.read(8)
    model.tiers.restart_counting()
    speeds = {}
    for tokens, steps in {1: 96, 4: 24, 64: 4, prefill: 2}.items():
        seconds = [probe.time_counting(tokens) for _ in range(steps)][steps // 3 :]  # the first fill the cache
        speeds[f"batches of {tokens}"] = tokens / statistics.median(seconds)
    return {
        "engine": model.plan.expert_engine,
        "logits": logits,
        "tokens_per_second": speeds,
        "notices": list(model.info().notices),
        "plan": describe_plan(model.plan),
        "counters": model.tiers.counters(),
    }
