"""`strata bench --calibrate`: finds the fastest way to use a GPU's expert cache, and remembers it."""

from strata_cli.base.progress import Reporter
from strata_cli.llama.parent.gpu_records import Calibration, flags
from strata_cli.llama.parent.isolated import calibrate_gpu
from strata_cli.planning.spec import ModelSpec


def calibrate(spec: ModelSpec, reporter: Reporter) -> Calibration:
    with reporter.task("Calibrating"):
        result, notices = calibrate_gpu(spec)
    for notice in notices:
        reporter.notice(notice)
    return result


def describe(result: Calibration) -> str:
    lines = [f"{trial.tokens_per_second:8.1f} tok/s  {flags(trial)}" for trial in result.trials]
    return "\n".join([*lines, f"Remembered for this machine and model: {flags(result)}"])
