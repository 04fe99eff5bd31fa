"""Chooses the GPU's expert engine and opens the model's context with it. A first start also checks and calibrates."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from strata_cli.base.errors import EngineError
from strata_cli.base.text import format_size
from strata_cli.llama.context import Context, Floats
from strata_cli.llama.gpu import self_check
from strata_cli.llama.gpu.calibration import QUICK, THOROUGH, CalibrationBudget, choose, time_fractions
from strata_cli.llama.gpu.engine import GpuEngine
from strata_cli.llama.library import allocations
from strata_cli.llama.loader import Loader
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.paging.expert_tiers import ExpertTiers
from strata_cli.llama.parent.gpu_records import Calibration, GpuRecords, Trial, flags
from strata_cli.llama.vocabulary import Vocabulary
from strata_cli.planning.plan import MOST_OUTPUTS, Part, Plan
from strata_cli.planning.spec import ModelSpec

_PATIENCE_SECONDS = 60  # for the self-check, on top of what the plain path and a slow disk may need
_SLOW_DISK = 100e6  # bytes a second


class OtherEngineError(Exception):
    """llama.cpp's cache is to be used after all, which takes another plan."""


@contextmanager
def _for_a_while() -> Iterator[ExitStack]:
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

    def plain_logits(self) -> dict[str, Floats]:
        """With no cache: ggml's scheduler hands every expert block to the CPU."""
        parameters = self.loader.context_parameters()
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = 256, MOST_OUTPUTS, MOST_OUTPUTS
        with _for_a_while() as undo:
            return self_check.logits_by_kind(self.probe(self.loader.open_context(self.handle, parameters, undo)))


class GpuStart:
    def __init__(
        self, spec: ModelSpec, gpus: tuple[str, ...], unavailable: str, notice: Callable[[str], None], *, afresh: bool
    ) -> None:
        """`unavailable` is why Strata's engine can't run here. `afresh` sets aside what is remembered."""
        self._spec, self._notice, self._afresh = spec, notice, afresh
        self._records = GpuRecords(spec, gpus)
        self.calibration: Calibration | None = None if afresh or not gpus else self._records.calibration()
        self._problem = None if afresh or not gpus else self._records.check_problem()
        asked = "auto" if afresh else spec.options.expert_engine
        wanted = self.calibration.engine if asked == "auto" and self.calibration else asked
        self.in_stream = wanted != "llama" and not unavailable and not self._problem
        self._obstacle = ""
        if asked != "llama" and self._problem and not unavailable:
            self._note_failure(self._problem)
        elif asked == "strata" or (wanted != "llama" and any(gpu.startswith("NVIDIA") for gpu in gpus)):
            self._obstacle = unavailable and f"can't be used: {unavailable}."

    def _note_failure(self, problem: str) -> None:
        self.in_stream = False
        self._obstacle = f"failed its self-check here: {problem}. `strata bench --calibrate` checks it again."

    def _pcie_frac(self, plan: Plan) -> float:
        if self._spec.options.pcie_frac is not None or not self.calibration:
            return plan.pcie_frac
        found = self.calibration.pcie_frac_for("strata" if plan.in_stream else "llama")
        return plan.pcie_frac if found is None else found

    def _budget(self) -> CalibrationBudget | None:
        options = self._spec.options
        is_open = options.expert_engine == "auto" and options.pcie_frac is None and options.backend == "strata"
        return None if self.calibration else THOROUGH if self._afresh else QUICK if is_open else None

    def _time_llama(self, loaded: Loaded, budget: CalibrationBudget) -> list[Trial]:
        plan, trials = loaded.loader.plan, list[Trial]()
        size = plan.size(Part.EXPERT_CACHE)
        if plan.in_stream and self._spec.options.expert_cache == "auto":  # it lends nothing, and uploads beside it
            size -= sum(plan.lent.values()) + self._spec.shape.largest_expert_layer
        for fraction in budget.llama_fractions if size > 0 else ():
            try:
                with _for_a_while() as undo:
                    trials += time_fractions(
                        loaded.probe(loaded.open(undo, size, fraction)), "llama", [fraction], budget
                    )
            except EngineError:
                if not plan.in_stream:
                    raise
                break  # there is no room for it in a plan that was made for the other
        return trials

    def _calibrate(self, trials: list[Trial]) -> Calibration:
        self.calibration = choose(trials)
        self._records.note_calibration(self.calibration)
        self._notice(f"Calibrated for this machine and model: {flags(self.calibration)}.")
        return self.calibration

    def _open_engine(self, loaded: Loaded, engine: GpuEngine, undo: ExitStack) -> Context:
        undo.callback(engine.close)
        engine.open(loaded.tiers.profile)
        loaded.tiers.gpu, loaded.tiers.gpu_engine = engine, "strata"
        engine.follow(context := loaded.open(undo))
        return context

    def _open_checked(self, loaded: Loaded, engine: GpuEngine, undo: ExitStack) -> Context:
        start = time.monotonic()
        reference = loaded.plain_logits()
        seconds = _PATIENCE_SECONDS + 10 * (time.monotonic() - start) + self._spec.shape.expert_bytes / _SLOW_DISK
        try:
            with self_check.recorded(self._records, seconds):
                context = self._open_engine(loaded, engine, undo)
                with loaded.probe(context) as probe:
                    self_check.compare(reference, self_check.logits_by_kind(probe, engine))
        except self_check.CheckFailedError as error:
            self._note_failure(str(error))
            raise OtherEngineError from None
        self._problem = ""
        return context

    def _open_strata(self, loaded: Loaded, engine: GpuEngine, undo: ExitStack) -> Context:
        budget = self._budget()
        trials = self._time_llama(loaded, budget) if budget else []
        context = (self._open_checked if self._problem is None else self._open_engine)(loaded, engine, undo)
        with loaded.probe(context) as probe:
            if budget:
                fractions = budget.strata_fractions if loaded.loader.plan.pinned else (0,)
                trials += time_fractions(probe, "strata", fractions, budget, engine.set_pcie_frac)
            else:
                probe.read(1)  # fills the cache
        if budget and self._calibrate(trials).engine == "llama" and not self._afresh:
            self.in_stream = False
            raise OtherEngineError
        engine.set_pcie_frac(self._pcie_frac(loaded.loader.plan))
        if unpinned := engine.unpinned_bytes():
            self._notice(f"The system refused to pin {format_size(unpinned)} of experts, so those upload more slowly.")
        return context

    def _open_llama(self, loaded: Loaded, undo: ExitStack) -> Context:
        plan = loaded.loader.plan
        if self._obstacle:
            self._notice(f"Strata's GPU expert engine {self._obstacle} Using llama.cpp's cache.")
        elif self._spec.options.expert_engine == "strata":
            self._notice("Strata's GPU expert engine has too little VRAM here. Using llama.cpp's cache.")
        if budget := self._budget():
            self._calibrate(self._time_llama(loaded, budget))
        return loaded.open(undo, plan.size(Part.EXPERT_CACHE), self._pcie_frac(plan))

    def open(self, loaded: Loaded, undo: ExitStack) -> tuple[Context, Plan]:
        """Also returns the plan as it was tuned."""
        plan = loaded.loader.plan
        if not plan.size(Part.EXPERT_CACHE):
            return loaded.open(undo), plan
        engine = loaded.engine
        context = self._open_strata(loaded, engine, undo) if engine else self._open_llama(loaded, undo)
        loaded.tiers.restart_counting()
        return context, replace(plan, pcie_frac=self._pcie_frac(plan))
