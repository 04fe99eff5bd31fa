"""Times the ways to use a GPU's expert cache, on weights that are already loaded."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.parent.gpu_records import Calibration, Trial
from strata_cli.planning.plan import ExpertEngine

_CLEAR_LEAD = 1.03  # Strata's engine must win by more than noise
_BURST = 6  # steps with one setting


@dataclass(frozen=True)
class CalibrationBudget:
    llama_fractions: tuple[float, ...]  # each takes a context of its own
    strata_fractions: tuple[float, ...]
    rounds: int
    seconds: float  # after which a context's remaining rounds are left out


QUICK = CalibrationBudget((0.1, 0.6), (0, 0.25, 0.5), 3, 5)
THOROUGH = CalibrationBudget((0.05, 0.25, 0.5, 0.75, 1), (0, 0.15, 0.3, 0.5, 0.75), 6, 30)


def time_fractions(
    probe: Probe,
    engine: ExpertEngine,
    fractions: Sequence[float],
    budget: CalibrationBudget,
    use: Callable[[float], None] = lambda _: None,
) -> list[Trial]:
    """Times each --pcie-frac in turn, a few steps at a time, while one text is generated. `use` applies one."""
    deadline = time.monotonic() + budget.seconds
    probe.read(16)
    for _ in range(4 * _BURST):  # the cache learns the text
        if time.monotonic() < deadline - budget.seconds / 2:
            probe.time_step()
    seconds: dict[float, list[float]] = {fraction: [] for fraction in fractions}
    for _ in range(budget.rounds):
        for fraction, times in seconds.items():
            use(fraction)
            times += [probe.time_step() for _ in range(_BURST)]
        if time.monotonic() > deadline:
            break
    return [Trial(engine, fraction, 1 / statistics.median(times)) for fraction, times in seconds.items()]


def choose(trials: Sequence[Trial]) -> Calibration:
    def score(trial: Trial) -> float:
        return trial.tokens_per_second * (_CLEAR_LEAD if trial.engine is ExpertEngine.LLAMA else 1)

    best = max(trials, key=score)
    return Calibration(best.engine, best.pcie_frac, tuple(trials))
