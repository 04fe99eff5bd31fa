"""Chooses the GPU's expert engine and opens the model's context with it. A first start also checks and calibrates."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from strata_cli.base.errors import EngineError
from strata_cli.base.text import format_size
from strata_cli.llama.context import Context
from strata_cli.llama.failures import ExpertReadError, KernelsError, LateStepError, PinningRefusedError
from strata_cli.llama.gpu import self_check
from strata_cli.llama.gpu.build import loaded_build
from strata_cli.llama.gpu.cache_check import check_cache_use
from strata_cli.llama.gpu.calibration import QUICK, THOROUGH, CalibrationBudget, choose, measure_speeds, time_engine
from strata_cli.llama.gpu.engine import GpuEngine
from strata_cli.llama.gpu.speeds import Speeds
from strata_cli.llama.library import allocations
from strata_cli.llama.loader import Loader
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.paging.expert_tiers import ExpertTiers
from strata_cli.llama.parent.gpu_records import Calibration, GpuRecords, Trial, flags
from strata_cli.llama.vocabulary import Vocabulary
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import MOST_OUTPUTS, ExpertEngine, Part, Plan
from strata_cli.planning.spec import ModelSpec

_PATIENCE_SECONDS = 60  # for the self-check, on top of what a slow disk and slow memory may need
_SLOW_DISK, _SLOW_MEMORY = 100e6, 2e9  # bytes a second
_ATTEMPTS = 3  # a busy machine can make any step late

_Result = TypeVar("_Result")


@contextmanager
def _uncounted() -> Iterator[ExitStack]:
    """For contexts that are closed again, and so don't count among the model's allocations."""
    before = allocations.copy()
    try:
        with ExitStack() as undo:
            yield undo
    finally:
        allocations.clear()
        allocations.update(before)


@dataclass(frozen=True)
class Loaded:
    """A model's weights, before it has a context."""

    loader: Loader
    handle: int
    vocabulary: Vocabulary
    tiers: ExpertTiers
    engine: GpuEngine | None

    def probe(self, context: Context) -> Probe:
        return Probe(context, self.tiers, self.vocabulary)

    def open(self, undo: ExitStack, llama_cache: int = 0, pcie_frac: float = 0) -> Context:
        parameters = self.loader.context_parameters()
        if llama_cache:
            parameters.moe_cache_size, parameters.moe_cache_cpu_share = llama_cache, 1 - pcie_frac
        return self.loader.open_context(self.handle, parameters, undo)

    def open_with(self, engine: GpuEngine, undo: ExitStack) -> Context:
        undo.callback(engine.close)
        engine.open(self.tiers.profile)
        self.tiers.gpu = engine
        undo.callback(setattr, self.tiers, "gpu", None)
        engine.follow(context := self.open(undo))
        return context

    def _small_parameters(self) -> Any:
        parameters = self.loader.context_parameters()
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = 256, MOST_OUTPUTS, MOST_OUTPUTS
        return parameters

    def check_llama_cache(self) -> str:
        """A notice, or nothing. Raises UnusedCacheError."""
        parameters, plan = self._small_parameters(), self.loader.plan
        parameters.moe_cache_size, parameters.moe_cache_cpu_share = plan.size(Part.EXPERT_CACHE), 0
        with _uncounted() as undo:
            context = self.loader.open_context(self.handle, parameters, undo)
            return check_cache_use(self.probe(context), self.tiers, self.loader.spec.shape, plan)

    def plain_logits(self, follows: GpuEngine) -> self_check.Logits:
        """With no cache: ggml's scheduler hands every expert block to the CPU. The engine must be closed."""
        parameters = self._small_parameters()
        parameters.op_offload, parameters.cb_eval = False, follows.route_follower
        with _uncounted() as undo:
            context = self.loader.open_context(self.handle, parameters, undo)
            return self_check.logits_by_kind(self.probe(context), follows)


def _retrying_late_steps(loaded: Loaded, context: Context, work: Callable[[Probe], _Result]) -> _Result:
    """Begins the work again if a step of it is late."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(LateStepError), loaded.probe(context) as probe:
            return work(probe)
    with loaded.probe(context) as probe:
        return work(probe)


def _why_unavailable(spec: ModelSpec, machine: Machine, *, has_kernels: bool) -> str:
    """Empty if Strata's engine can run on all of the machine's GPUs."""
    if not has_kernels:
        return "it is part of Strata's kernels, which are off"
    if not all(gpu.runs_strata_engine for gpu in machine.gpus):
        return "it needs CUDA devices, and kernels that were built with CUDA"
    if spec.lora and spec.lora.changes_experts:
        return "the LoRA changes the experts"
    return ""


class GpuStart:
    def __init__(
        self, spec: ModelSpec, machine: Machine, notice: Callable[[str], None], *, has_kernels: bool, afresh: bool
    ) -> None:
        """`afresh` ignores the recorded self-check and calibration, and runs both again."""
        self._spec, self._notice, self._afresh = spec, notice, afresh
        self._has_kernels = has_kernels
        can_run = any(gpu.runs_strata_engine for gpu in machine.gpus)
        self._records = GpuRecords(spec, machine.gpu_descriptions, loaded_build() if can_run else ())
        self._measured: Speeds | None = None
        recalls = bool(machine.gpus) and not afresh
        self.calibration: Calibration | None = self._records.calibration() if recalls else None
        # Why the self-check failed. Empty if it passed, and None if it has yet to run.
        self._problem = self._records.check_problem() if recalls else None
        self._obstacle = ""  # why Strata's engine is not used, though it was wanted
        self.engines: tuple[ExpertEngine, ...] = (ExpertEngine.LLAMA,)  # to try, in order
        if not self._wants_strata():
            return
        if unavailable := _why_unavailable(spec, machine, has_kernels=has_kernels):
            # With --expert-engine auto, only the first start says so: on most makes of GPU there is nothing to fix.
            if spec.options.expert_engine == "strata" or spec.lora or not self.calibration:
                self._obstacle = f"can't be used: {unavailable}."
        elif self._problem:
            self._note_failure(self._problem)
        else:
            self.engines = (ExpertEngine.STRATA, ExpertEngine.LLAMA)

    def _wants_strata(self) -> bool:
        asked = "auto" if self._afresh else self._spec.options.expert_engine
        if asked != "auto":
            return asked == "strata"
        if self.calibration and self.calibration.has_tried(ExpertEngine.STRATA):
            return self.calibration.engine is ExpertEngine.STRATA
        return True

    def _note_failure(self, problem: str) -> None:
        self._obstacle = f"failed its self-check here: {problem}. `strata bench --calibrate` checks it again."

    def _pcie_frac(self, plan: Plan) -> float:
        if plan.expert_engine is ExpertEngine.STRATA:
            return round(self._measured.pcie_frac, 2) if self._measured else plan.pcie_frac
        if self._spec.options.pcie_frac is not None or not (self.calibration and plan.expert_engine):
            return plan.pcie_frac
        found = self.calibration.pcie_frac_for(plan.expert_engine)
        return plan.pcie_frac if found is None else found

    def _budget(self, engine: ExpertEngine) -> CalibrationBudget | None:
        """None if the engine needs no calibration."""
        options = self._spec.options
        if self.calibration and self.calibration.has_tried(engine):
            return None
        if self._afresh:
            return THOROUGH
        is_open = options.expert_engine == "auto" and options.pcie_frac is None and options.backend == "strata"
        return QUICK if is_open else None

    def _time_llama(self, loaded: Loaded, budget: CalibrationBudget) -> list[Trial]:
        plan, trials = loaded.loader.plan, list[Trial]()
        size, is_stratas_plan = plan.size(Part.EXPERT_CACHE), plan.expert_engine is ExpertEngine.STRATA
        if is_stratas_plan and self._spec.options.expert_cache == "auto":
            # llama.cpp's cache has no use of the compute buffer, and needs room beside it to upload a layer.
            size -= sum(plan.cache_in_compute.values()) + self._spec.shape.largest_expert_layer
        for fraction in budget.llama_fractions if size > 0 else ():
            try:
                with _uncounted() as undo:
                    probe = loaded.probe(loaded.open(undo, size, fraction))
                    trials.append(time_engine(probe, ExpertEngine.LLAMA, fraction, budget))
            except ExpertReadError:
                raise  # or the calibration would be remembered without llama.cpp's cache
            except EngineError:
                if not is_stratas_plan:
                    raise
                break  # there is no room for it in a plan that was made for the other
        return trials

    def _calibrate(self, trials: list[Trial]) -> Calibration:
        self.calibration = choose(trials)
        self._records.note_calibration(self.calibration)
        self._notice(f"Calibrated for this machine and model: {flags(self.calibration)}.")
        return self.calibration

    def _check(self, loaded: Loaded, engine: GpuEngine) -> None:
        """Raises CheckFailedError."""
        shape = self._spec.shape
        reading = shape.expert_bytes / _SLOW_DISK + self_check.STEPS * shape.bytes_per_token / _SLOW_MEMORY
        with self_check.watched(self._records, _PATIENCE_SECONDS + reading), _uncounted() as undo:
            context = loaded.open_with(engine, undo)
            found = _retrying_late_steps(loaded, context, lambda probe: self_check.engine_logits(probe, engine))
        self._problem = self_check.problem_with(found, loaded.plain_logits(follows=engine))
        self._records.note_check(self._problem)
        if self._problem:
            raise self_check.CheckFailedError(self._problem)

    def _open_strata(self, loaded: Loaded, engine: GpuEngine, undo: ExitStack) -> Context | None:
        """None if the calibration finds llama.cpp's cache faster."""
        budget = self._budget(ExpertEngine.STRATA)
        trials = self._time_llama(loaded, budget) if budget else []
        if self._problem is None:
            self._check(loaded, engine)
        context = loaded.open_with(engine, undo)
        if self._spec.options.pcie_frac is None:
            self._measured = _retrying_late_steps(loaded, context, lambda probe: measure_speeds(probe, engine))
            engine.set_speeds(self._measured)
        if budget:
            time_strata = partial(time_engine, engine=ExpertEngine.STRATA, pcie_frac=None, budget=budget)
            trials.append(_retrying_late_steps(loaded, context, time_strata))
            if self._calibrate(trials).engine is ExpertEngine.LLAMA and not self._afresh:
                return None
        _retrying_late_steps(loaded, context, lambda probe: probe.read(1))  # fills the cache
        if unpinned := engine.unpinned_bytes():
            self._notice(f"The system refused to pin {format_size(unpinned)} of experts, so those upload more slowly.")
        return context

    def _open_llama(self, loaded: Loaded, undo: ExitStack) -> Context:
        plan = loaded.loader.plan
        if self._has_kernels and (notice := loaded.check_llama_cache()):  # they do the counting
            self._notice(notice)
        if self._obstacle:
            self._notice(f"Strata's GPU expert engine {self._obstacle} Using llama.cpp's cache.")
        elif self._spec.options.expert_engine == "strata":
            self._notice("Strata's GPU expert engine has too little VRAM here. Using llama.cpp's cache.")
        if budget := self._budget(ExpertEngine.LLAMA):
            self._calibrate(self._time_llama(loaded, budget))
        return loaded.open(undo, plan.size(Part.EXPERT_CACHE), self._pcie_frac(plan))

    def _note_mishap(self, error: KernelsError) -> None:
        self._obstacle = f"can't be used just now: {error.reason}. The next start tries it again."

    def reserve(self, engine: GpuEngine, undo: ExitStack) -> bool:
        """Call it before the weights are loaded. If it is False, the caller must plan again for llama.cpp's cache."""
        undo.callback(engine.release)
        try:
            engine.reserve()
        except PinningRefusedError as error:
            self._note_mishap(error)
            return False
        return True

    def open(self, loaded: Loaded, undo: ExitStack) -> Context | None:
        """None if Strata's engine fails or is slower. The caller must then plan and load again for llama.cpp's."""
        if not loaded.loader.plan.expert_engine:
            return loaded.open(undo)
        if not loaded.engine:
            return self._open_llama(loaded, undo)
        try:
            return self._open_strata(loaded, loaded.engine, undo)
        except self_check.CheckFailedError as error:
            self._note_failure(str(error))
        except LateStepError as error:
            self._note_mishap(error)
        return None

    def tuned(self, plan: Plan) -> Plan:
        return replace(plan, pcie_frac=self._pcie_frac(plan))
