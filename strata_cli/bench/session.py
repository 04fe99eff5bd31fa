"""One run of `strata bench`."""

import platform
import random
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib import metadata

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter
from strata_cli.bench.subjects import LocalSubject, Outcome, RemoteSubject, Subject
from strata_cli.bench.workloads import Workload, workloads
from strata_cli.chat.chat_model import ChatModel
from strata_cli.llama.parent.isolated import memory_bandwidth
from strata_cli.packs.roles import is_diffusion
from strata_cli.planning.machine import available_ram, processor_name
from strata_cli.planning.plan import DISK, RAM, Part
from strata_cli.planning.spec import ModelSpec

FORMAT = 1
_CONTEXT = 4096


def _chosen(spec: ModelSpec, only: str | None) -> list[Workload]:
    fitting = [w for w in workloads(spec.shape.vocabulary or 256) if w.context <= (spec.options.max_context or 0)]
    if is_diffusion(spec.shards.header):  # it refuses to chat
        fitting = [workload for workload in fitting if workload.name != "code edit"]
    wanted = tuple(name.strip().lower() for name in (only or "").split(","))
    exact = {workload.name for workload in fitting} & set(wanted)
    chosen = [w for w in fitting if w.name in exact or w.name.startswith(tuple(set(wanted) - exact))]
    if not chosen:
        names = "; ".join(workload.name for workload in fitting)
        raise StrataError(f"No workload is left to run.\nWith this --max-context, --only can be: {names or 'nothing'}.")
    return chosen


def _side(values: Sequence[float], outcomes: Sequence[Outcome]) -> Json:
    drafted, rates = (
        sum(o.drafted for o in outcomes),
        [o.expert_hit_rate for o in outcomes if o.expert_hit_rate is not None],
    )
    return {
        "median": statistics.median(values),
        "least": min(values),
        "most": max(values),
        "draft_acceptance": sum(outcome.accepted for outcome in outcomes) / drafted if drafted else None,
        "expert_hit_rate": statistics.mean(rates) if rates else None,
    }


class _Timer:
    """Times subjects in turn. The first round warms up, and who goes first changes every round."""

    def __init__(self, chosen: list[Workload], rounds: int) -> None:
        self._chosen, self._rounds = chosen, rounds
        self._seeds = {workload.name: random.sample(range(10**6), rounds + 1) for workload in chosen}
        self._results: dict[tuple[str, int], tuple[list[float], list[Outcome]]] = {}

    def measure(self, subjects: dict[int, Subject], reporter: Reporter) -> None:
        steps = [(workload, number) for workload in self._chosen for number in range(self._rounds + 1)]
        with reporter.task("Measuring", len(steps)) as update:
            for done, (workload, number) in enumerate(steps):
                for side, subject in list(subjects.items())[:: -1 if number % 2 else 1]:
                    subject.outcomes.clear()
                    value = workload.run(subject, self._seeds[workload.name][number])
                    values, outcomes = self._results.setdefault((workload.name, side), ([], []))
                    if number:
                        values.append(value)
                        outcomes += subject.outcomes
                update(done + 1)

    def summary(self) -> list[Json]:
        rows = []
        for workload in self._chosen:
            ours, theirs = (self._results[workload.name, side] for side in (0, 1))
            ratios = [b / a if workload.unit == "ms" else a / b for a, b in zip(ours[0], theirs[0], strict=True)]
            sides = {"strata": _side(*ours), "other": _side(*theirs)}
            rows.append({"name": workload.name, "unit": workload.unit, **sides, "speedup": statistics.median(ratios)})
        return rows


def _peak_memory(model: ChatModel) -> int | None:
    status = model.engine.status()
    return status.peak_bytes if status else None


def run_benchmark(spec: ModelSpec, against: str | None, rounds: int, only: str | None, reporter: Reporter) -> Json:
    context = spec.options.max_context or min(_CONTEXT, spec.shape.trained_context)
    # With no cache on disk, which would hold the prompts of an earlier run.
    spec = replace(spec, options=replace(spec.options, max_context=context, disk_cache_gib=0))
    timer = _Timer(_chosen(spec, only), rounds)
    with ExitStack() as cleanup:
        remote = cleanup.enter_context(closing(RemoteSubject(against))) if against else None
        model = cleanup.enter_context(ChatModel(spec, reporter))
        info, plan = model.engine.info, model.engine.info.plan
        plain = replace(spec.options, backend="ggml", spec=0, expert_engine="llama", threads=plan.threads)
        stock = replace(spec, options=plain)
        # Two copies would compete for VRAM, or for RAM where that is short; then they take turns at being loaded.
        room = not (plan.gpu_layers or plan.size(Part.EXPERTS, DISK)) and 2 * plan.total(RAM) < available_ram()
        together = bool(remote) or room
        baseline = cleanup.enter_context(ChatModel(stock, reporter)) if together and not remote else None
        other = remote or (baseline and LocalSubject(baseline))
        timer.measure({0: LocalSubject(model), **({1: other} if other else {})}, reporter)
        peak = _peak_memory(model)
        if not other:
            model.close()
            baseline = cleanup.enter_context(ChatModel(stock, reporter))
            timer.measure({1: LocalSubject(baseline)}, reporter)
        other_peak = _peak_memory(baseline) if baseline else None
    with reporter.task("Measuring memory bandwidth"):
        bandwidth = memory_bandwidth(plan.threads)
    return {
        "format": FORMAT,
        "model": {"name": spec.name, "bytes_per_token": spec.shape.bytes_per_token, "context": plan.context},
        "hardware": {
            "processor": processor_name(),
            "threads": plan.threads,
            "gpus": list(info.gpus),
            "system": platform.platform(),
            "memory_bytes_per_second": bandwidth,
        },
        "versions": {
            "strata": strata_cli.__version__,
            "llama-cpp-python": metadata.version("llama-cpp-python"),
            "python": platform.python_version(),
            "kernels": info.kernels,
        },
        "other": against or "--backend ggml --spec 0",
        "rounds": rounds,
        "alternating": together,
        "workloads": timer.summary(),
        "peak_memory": {"strata": peak, "other": other_peak},
    }
