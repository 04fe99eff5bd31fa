"""One-off native work. Each function imports llama.cpp inside itself, so that only its child process loads it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter
from strata_cli.llama.parent.gpu_records import Calibration
from strata_cli.llama.parent.in_child import in_child
from strata_cli.planning.machine import Installation, Machine
from strata_cli.planning.plan import Plan
from strata_cli.planning.spec import ModelSpec, Provision


@in_child("looking for GPUs")
def inspect_installation(rpc: str | None) -> Installation:
    from strata_cli.llama.measure import installation

    return installation.inspect(rpc)


def find_machine(rpc: str | None) -> Machine:
    return inspect_installation(rpc).machine


@in_child("sizing the model")
def provision_for(spec: ModelSpec) -> Provision:
    """What a start would give the model now, with llama.cpp's own sizes. No weights are read."""
    from strata_cli.llama.measure import installation

    return installation.plan_model(spec)


def measured_plan(spec: ModelSpec) -> Plan:
    return provision_for(spec).plan


@in_child("quantizing")
def _quantize(source: Path, target: Path, file_type: int) -> None:
    from strata_cli.llama.quantizer import quantize_file

    quantize_file(source, target, file_type)


def quantize(source: Path, target: Path, file_type: int, reporter: Reporter) -> None:
    with reporter.task("Quantizing"):
        _quantize(source, target, file_type)


@in_child("measuring memory")
def memory_bandwidth(threads: int) -> float:
    from strata_cli.llama.measure import bandwidth

    return bandwidth.memory_bandwidth(threads)


@in_child("calibrating")
def calibrate_gpu(spec: ModelSpec) -> tuple[Calibration, tuple[str, ...]]:
    """Also returns the notices of the start."""
    from strata_cli.llama.measure import gpu_trials

    return gpu_trials.calibrate(spec)


@in_child("trying the GPU")
def measure_gpu_engine(spec: ModelSpec) -> Json:
    from strata_cli.llama.measure import gpu_trials

    return gpu_trials.measure(spec)


@in_child("tokenizing the text")
def text_windows(spec: ModelSpec, text: str, tokens: int, context: int) -> Sequence[Sequence[int]]:
    from strata_cli.llama.measure import predictions

    return predictions.cut_into_windows(spec, text, tokens, context)


@in_child("reading the text")
def record_predictions(spec: ModelSpec, windows: Sequence[Sequence[int]], path: Path) -> None:
    from strata_cli.llama.measure import predictions

    predictions.record(spec, windows, path)


@in_child("reading the text")
def compare_predictions(spec: ModelSpec, windows: Sequence[Sequence[int]], path: Path) -> list[tuple[float, ...]]:
    from strata_cli.llama.measure import predictions

    return predictions.compare(spec, windows, path)


@in_child("planning a model")
def missing_details(spec: ModelSpec) -> list[str]:
    from strata_cli.llama.measure import build_trial

    return build_trial.missing_details(spec)


@in_child("running a model")
def run_briefly(spec: ModelSpec) -> tuple[list[NDArray[np.float32]], list[str]]:
    from strata_cli.llama.measure import build_trial

    return build_trial.run_briefly(spec)
