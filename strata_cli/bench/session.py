"""One run of `strata bench`."""

import platform
import random
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib import metadata

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter
from strata_cli.bench import agent_loop
from strata_cli.bench.baseline import unused_instructions
from strata_cli.bench.subjects import LocalSubject, Outcome, RemoteSubject, Subject
from strata_cli.bench.workloads import Workload, workloads
from strata_cli.chat.chat_model import ChatModel
from strata_cli.llama.parent.isolated import inspect_installation, memory_bandwidth
from strata_cli.packs.roles import is_diffusion
from strata_cli.planning.machine import available_ram, processor_name
from strata_cli.planning.plan import DISK, RAM, Part, Plan
from strata_cli.planning.spec import ModelInfo, ModelSpec

FORMAT = 1
_CONTEXT = 4096


@dataclass(frozen=True)
class Choices:
    rounds: int
    only: str | None = None
    depth: int | None = None  # of the agent's loop, which is played only if this or `only` asks for it

    @property
    def wanted(self) -> set[str]:
        return {name.strip().lower() for name in (self.only or "").split(",")}

    @property
    def agent_depth(self) -> int | None:
        is_named = any(name and agent_loop.NAME.startswith(name) for name in self.wanted)
        return self.depth or (agent_loop.DEFAULT_DEPTH if is_named else None)


def _context(spec: ModelSpec, choices: Choices) -> int:
    usual = spec.options.max_context or min(_CONTEXT, spec.shape.trained_context)
    if not (depth := choices.agent_depth):
        return usual
    needed = agent_loop.context_needed(depth, choices.rounds)
    if needed > (most := spec.options.max_context or spec.longest_context):
        limit = "--max-context" if spec.options.max_context else f"the longest of {spec.name}"
        raise StrataError(
            f"A depth of {depth:,} and {choices.rounds} more turns need a context of {needed:,} tokens, and {limit} "
            f"is {most:,}.\nLower --depth or --rounds."
        )
    return max(usual, needed)


def _chosen(spec: ModelSpec, choices: Choices) -> list[Workload]:
    """All but the agent's loop, which can be made only once the model is loaded."""
    fitting = [w for w in workloads(spec.shape.vocabulary or 256) if w.context <= (spec.options.max_context or 0)]
    if is_diffusion(spec.shards.header):  # it refuses to chat
        fitting = [workload for workload in fitting if workload.name != "code edit"]
    exact = {workload.name for workload in fitting} & choices.wanted
    chosen = [w for w in fitting if w.name in exact or w.name.startswith(tuple(choices.wanted - exact))]
    if not chosen and not choices.agent_depth:
        names = "; ".join([*(workload.name for workload in fitting), agent_loop.NAME])
        raise StrataError(f"No workload is left to run.\nWith this --max-context, --only can be: {names}.")
    return chosen


def _mean(counts: Sequence[int | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return statistics.mean(known) if known and len(known) == len(counts) else None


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
        "tokens_per_request": {
            "prompt": _mean([outcome.prompt_tokens for outcome in outcomes]),
            "cached": _mean([outcome.cached_tokens for outcome in outcomes]),
            "output": _mean([outcome.output_tokens for outcome in outcomes]),
        },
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
            ratios = [a / b if workload.unit == "tok/s" else b / a for a, b in zip(ours[0], theirs[0], strict=True)]
            sides = {"strata": _side(*ours), "other": _side(*theirs)}
            rows.append({"name": workload.name, "unit": workload.unit, **sides, "speedup": statistics.median(ratios)})
        return rows


def _peak_memory(model: ChatModel) -> int | None:
    status = model.engine.status()
    return status.peak_bytes if status else None


def _has_room_for_both(spec: ModelSpec, plan: Plan, other: ModelSpec) -> bool:
    """Two models would compete for VRAM, or for RAM where that is short. Then they take turns at being loaded."""
    if plan.gpu_layers or plan.size(Part.EXPERTS, DISK):
        return False
    return 2 * (plan.total(RAM) + max(0, _weight_bytes(other) - _weight_bytes(spec))) < available_ram()


def _weight_bytes(spec: ModelSpec) -> int:
    return sum(tensor.size for tensor in spec.shards.tensors)


def _describe_model(spec: ModelSpec) -> Json:
    return {"name": spec.name, "bytes": _weight_bytes(spec), "bytes_per_token": spec.shape.bytes_per_token}


class Benchmark:
    """Of `spec` against a server's address, another pack, or by default itself on stock ggml. Making one checks it."""

    def __init__(self, spec: ModelSpec, rival: str | ModelSpec | None, choices: Choices) -> None:
        context = min(_context(each, choices) for each in (spec, rival) if isinstance(each, ModelSpec))

        def prepared(each: ModelSpec) -> ModelSpec:
            # With no cache on disk, which would hold the prompts of an earlier run.
            return replace(each, options=replace(each.options, max_context=context, disk_cache_gib=0))

        self._spec, self._choices = prepared(spec), choices
        self._url = rival if isinstance(rival, str) else None
        self._pack = prepared(rival) if isinstance(rival, ModelSpec) else None
        self._workloads = _chosen(self._spec, choices)

    def _timer(self, model: ChatModel) -> _Timer:
        depth, rounds = self._choices.agent_depth, self._choices.rounds
        return _Timer([*self._workloads, *([agent_loop.agent_workload(model, depth, rounds)] if depth else [])], rounds)

    def _measure(self, reporter: Reporter) -> tuple[ModelInfo, Json]:
        spec = self._spec
        with ExitStack() as cleanup:
            remote = cleanup.enter_context(closing(RemoteSubject(self._url))) if self._url else None
            model = cleanup.enter_context(ChatModel(spec, reporter))
            info, timer = model.engine.info, self._timer(model)
            plain = replace(spec.options, backend="ggml", spec=0, expert_engine="llama", threads=info.plan.threads)
            rival = self._pack or replace(spec, options=plain)
            together = bool(remote) or _has_room_for_both(spec, info.plan, rival)
            baseline = cleanup.enter_context(ChatModel(rival, reporter)) if together and not remote else None
            other = remote or (baseline and LocalSubject(baseline))
            timer.measure({0: LocalSubject(model), **({1: other} if other else {})}, reporter)
            peak = _peak_memory(model)
            if not other:
                model.close()
                baseline = cleanup.enter_context(ChatModel(rival, reporter))
                timer.measure({1: LocalSubject(baseline)}, reporter)
            peaks = {"strata": peak, "other": _peak_memory(baseline) if baseline else None}
        return info, {"alternating": together, "workloads": timer.summary(), "peak_memory": peaks}

    def run(self, reporter: Reporter) -> Json:
        unused = unused_instructions(inspect_installation(None))
        info, measured = self._measure(reporter)
        with reporter.task("Measuring memory bandwidth"):
            bandwidth = memory_bandwidth(info.plan.threads)
        return {
            "format": FORMAT,
            "model": _describe_model(self._spec) | {"context": info.plan.context},
            "hardware": {
                "processor": processor_name(),
                "threads": info.plan.threads,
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
            "other": self._pack.name if self._pack else self._url or "--backend ggml --spec 0",
            "other_model": _describe_model(self._pack) if self._pack else None,
            "ggml_lacks": unused,
            "generic_baseline": None if self._url or self._pack else bool(unused),
            "rounds": self._choices.rounds,
            **measured,
        }
