"""`strata bench --calibrate`: finds the fastest way to use a GPU's expert cache, and remembers it."""

from strata_cli.base.progress import Reporter
from strata_cli.llama.parent.gpu_records import Calibration, Trial, flags
from strata_cli.llama.parent.isolated import calibrate_gpu
from strata_cli.planning.spec import ModelSpec


def calibrate(spec: ModelSpec, reporter: Reporter) -> Calibration:
    with reporter.task("Calibrating"):
        result, notices = calibrate_gpu(spec)
    for notice in notices:
        reporter.notice(notice)
    return result


def _describe_trial(trial: Trial) -> str:
    return f"{trial.tokens_per_second:8.1f} {trial.prompt_tokens_per_second:8.1f}  {flags(trial)}"


def describe(result: Calibration) -> str:
    lines = [f"{'decode':>8} {'prompt':>8}  (tok/s)", *map(_describe_trial, result.trials)]
    return "\n".join([*lines, f"Remembered for this machine and model: {flags(result)}"])
