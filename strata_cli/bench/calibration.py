"""Finds the fastest way to use a GPU's expert cache, and remembers it for each machine and model."""

import hashlib
import json
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from filelock import FileLock

import strata_cli
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.files import write_atomically
from strata_cli.base.folders import data_folder
from strata_cli.base.progress import Reporter
from strata_cli.bench.subjects import LocalSubject
from strata_cli.bench.workloads import decode
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Json
from strata_cli.llama.isolated import find_machine, may_have_gpus
from strata_cli.planning.machine import processor_name
from strata_cli.planning.plan import Part, make_plan
from strata_cli.planning.spec import ModelInfo, ModelSpec

_FORMAT = 1
_QUICK_FRACTIONS, _ALL_FRACTIONS = (0.1, 0.6), (0.05, 0.25, 0.5, 0.75, 1.0)
_CLEAR_LEAD = 1.03  # Strata's tier must win by more than noise


@dataclass(frozen=True)
class Trial:
    engine: str
    pcie_frac: float | None
    tokens_per_second: float


@dataclass(frozen=True)
class Calibration:
    engine: str
    pcie_frac: float | None
    trials: tuple[Trial, ...] = ()

    def as_json(self) -> Json:
        return asdict(self)

    def describe(self) -> str:
        def flags(engine: str, fraction: float | None) -> str:
            return f"--expert-engine {engine}" + (
                f" --pcie-frac {fraction:g}" if engine == "llama" and fraction else ""
            )

        lines = [
            f"{trial.tokens_per_second:8.1f} tok/s  {flags(trial.engine, trial.pcie_frac)}" for trial in self.trials
        ]
        return "\n".join([*lines, f"Remembered for this machine and model: {flags(self.engine, self.pcie_frac)}"])


def _path() -> Path:
    return data_folder() / "calibration.json"


def _key(spec: ModelSpec, gpus: tuple[str, ...]) -> str:
    model = [spec.shards.header.architecture, spec.shape.expert_bytes, spec.shape.bytes_per_token]
    return hashlib.sha256(json.dumps([strata_cli.__version__, processor_name(), gpus, model]).encode()).hexdigest()[:24]


def _stored() -> Json:
    """A file that can't be read counts as empty: everything in it can be measured again."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_path().read_text(encoding="utf-8"))
        if stored["format"] == _FORMAT:
            return dict(stored["results"])
    return {}


def _remember(key: str, result: Calibration) -> None:
    _path().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_path().with_suffix(".lock")):
        write_atomically(
            _path(), json.dumps({"format": _FORMAT, "results": _stored() | {key: result.as_json()}}, indent=1)
        )


def choose(trials: list[Trial]) -> Calibration:
    llama = max((trial for trial in trials if trial.engine == "llama"), key=lambda trial: trial.tokens_per_second)
    leads = any(t.engine == "strata" and t.tokens_per_second > _CLEAR_LEAD * llama.tokens_per_second for t in trials)
    return Calibration("strata" if leads else "llama", llama.pcie_frac, tuple(trials))


def _trials(spec: ModelSpec, reporter: Reporter, *, thorough: bool) -> Iterator[tuple[Trial, ModelInfo]]:
    """One after another, since two caches don't fit in one GPU."""
    settings: list[tuple[str, float | None]] = [
        ("llama", f) for f in (_ALL_FRACTIONS if thorough else _QUICK_FRACTIONS)
    ]
    with reporter.task("Calibrating" + ("" if thorough else " (Ctrl+C skips it)"), len(settings) + 1) as update:
        for done, (engine, fraction) in enumerate([*settings, ("strata", None)]):
            options = replace(spec.options, expert_engine="llama" if fraction else "strata", pcie_frac=fraction, spec=0)
            with ChatModel(replace(spec, options=options), Reporter()) as model:
                info = model.engine.info
                if not info.plan.size(Part.EXPERT_CACHE):
                    raise StrataError("There is nothing to calibrate: this model uses no GPU expert cache here.")
                if info.expert_engine != engine:  # Strata's tier failed its check against the CPU, or wasn't built
                    return
                # The first round fills the cache.
                speeds = [
                    decode(LocalSubject(model), seed, 128 if thorough else 48) for seed in range(4 if thorough else 2)
                ]
            yield Trial(engine, fraction, statistics.median(speeds[1:])), info
            update(done + 1)
            if not any(home.startswith("CUDA") for home in info.plan.homes) and done + 1 == len(settings):
                return


def calibrate(spec: ModelSpec, reporter: Reporter, *, thorough: bool) -> Calibration:
    trials, gpus = [], tuple[str, ...]()
    try:
        for trial, info in _trials(spec, reporter, thorough=thorough):
            trials.append(trial)
            gpus = info.gpus
    except EngineError as error:
        if not trials:
            raise
        reporter.notice(f"Calibration ended early: {error}")
    result = choose(trials)
    _remember(_key(spec, gpus), result)
    return result


def calibrated(spec: ModelSpec, reporter: Reporter) -> ModelSpec:
    """The spec with `auto` settled by what was measured, measuring first if this is the first start on this GPU."""
    options = spec.options
    if options.expert_engine != "auto" or options.backend != "strata" or not spec.shape.experts:
        return spec
    if not may_have_gpus(options.rpc):
        return spec
    machine = find_machine(options.rpc)
    if not machine.gpus or not make_plan(spec.shape, machine, options).size(Part.EXPERT_CACHE):
        return spec
    key = _key(spec, machine.gpu_descriptions)
    try:
        result = Calibration(_stored()[key]["engine"], _stored()[key]["pcie_frac"])
    except (KeyError, TypeError):
        try:
            result = calibrate(spec, reporter, thorough=False)
        except KeyboardInterrupt:
            _remember(key, result := Calibration("llama", None))
            reporter.notice("Skipped. `strata bench --calibrate` does it later.")
    fraction = result.pcie_frac if options.pcie_frac is None else options.pcie_frac
    engine: Literal["strata", "llama"] = "strata" if result.engine == "strata" else "llama"
    return replace(spec, options=replace(options, expert_engine=engine, pcie_frac=fraction))
