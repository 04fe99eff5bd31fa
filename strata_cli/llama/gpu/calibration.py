"""Times the ways to use a GPU's expert cache, on weights that are already loaded."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from strata_cli.llama.gpu.engine import GpuEngine
from strata_cli.llama.gpu.speeds import Speeds
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.parent.gpu_records import TURN_READS, Calibration, Trial
from strata_cli.planning.plan import ExpertEngine

_CLEAR_LEAD = 1.03  # Strata's engine must win by more than noise
_WARM_UP_STEPS, _LEAST_STEPS = 24, 6
_METERED_STEPS, _METERED_BATCH = 8, 192


@dataclass(frozen=True)
class CalibrationBudget:
    llama_fractions: tuple[float, ...]  # each takes a context of its own
    steps: int
    seconds: float  # after which a context's remaining steps are left out


QUICK = CalibrationBudget((0.1, 0.6), 18, 5)
THOROUGH = CalibrationBudget((0.05, 0.25, 0.5, 0.75, 1), 72, 30)


def measure_speeds(probe: Probe, engine: GpuEngine) -> Speeds:
    """From a few single tokens and one staged batch, whose misses the CPU computes."""
    with engine.timing():
        for _ in range(_METERED_STEPS):
            probe.read(1)
        probe.time_counting(min(_METERED_BATCH, probe.longest_batch()))
        return engine.take_speeds()


def _time_turn(probe: Probe, tokens: int, step_seconds: float) -> float:
    """With what it adds to the next step, which may have to fill the cache again."""
    return probe.time_counting(tokens) + max(probe.time_step() - step_seconds, 0)


def time_engine(probe: Probe, engine: ExpertEngine, pcie_frac: float | None, budget: CalibrationBudget) -> Trial:
    """Times single tokens of one text, and then a turn of a few hundred."""
    deadline = time.monotonic() + budget.seconds
    probe.read(16)
    for _ in range(_WARM_UP_STEPS):  # the cache learns the text
        if time.monotonic() < deadline - budget.seconds / 2:
            probe.time_step()
    times: list[float] = []
    while len(times) < _LEAST_STEPS or (len(times) < budget.steps and time.monotonic() < deadline):
        times.append(probe.time_step())
    step_seconds = statistics.median(times)
    tokens = min(TURN_READS, probe.longest_batch(), probe.room() // 2 - 1)
    turn_seconds = min(_time_turn(probe, tokens, step_seconds) for _ in range(2))  # the first loads CUDA's kernels
    return Trial(engine, pcie_frac, 1 / step_seconds, tokens / turn_seconds)


def choose(trials: Sequence[Trial]) -> Calibration:
    def seconds(trial: Trial) -> float:
        return trial.turn_seconds * (_CLEAR_LEAD if trial.engine is ExpertEngine.STRATA else 1)

    best = min(trials, key=seconds)
    return Calibration(best.engine, best.pcie_frac, tuple(trials))
