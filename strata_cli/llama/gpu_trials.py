"""What `strata bench` has a child process do with a GPU."""

from dataclasses import replace

from strata_cli.base.errors import StrataError
from strata_cli.llama.gpu_records import Calibration
from strata_cli.llama.model import Model
from strata_cli.planning.spec import ModelSpec


def calibrate(spec: ModelSpec) -> tuple[Calibration, tuple[str, ...]]:
    """Also returns the notices of the start."""
    options = replace(spec.options, expert_engine="auto", pcie_frac=None)
    model = Model(replace(spec, options=options), lambda _: None, recalibrate=True)
    if not model.gpu_start.calibration:
        raise StrataError("There is nothing to calibrate: this model uses no GPU expert cache here.")
    return model.gpu_start.calibration, model.info().notices
