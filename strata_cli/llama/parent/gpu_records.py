"""What has been found out about a model on this machine's GPUs. It loads no native code, so the parent can use it."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

import strata_cli
from strata_cli.base.child import KILLED
from strata_cli.base.files import open_to_read, write_atomically
from strata_cli.base.folders import data_folder
from strata_cli.base.ownership import json_starting_with, lock_path, own_path
from strata_cli.planning.machine import processor_name
from strata_cli.planning.plan import ExpertEngine
from strata_cli.planning.spec import ModelSpec

_FORMAT = 1
_CALIBRATIONS, _CHECKS = "calibration.json", "gpu-checks.json"
_IS_RECORDS = json_starting_with("format", "results")
_TIMINGS_SINCE = "0.1.0"  # part of a calibration's key: raise it in a release that makes earlier timings wrong

TURN_READS, TURN_WRITES = 600, 200  # tokens, in the turn that engines are compared by


@dataclass(frozen=True)
class Trial:
    engine: ExpertEngine
    pcie_frac: float | None
    tokens_per_second: float
    prompt_tokens_per_second: float | None = None  # None in a record from before prompts were timed

    @property
    def turn_seconds(self) -> float:
        reading = TURN_READS / self.prompt_tokens_per_second if self.prompt_tokens_per_second else 0
        return reading + TURN_WRITES / (self.tokens_per_second or 1e-9)


@dataclass(frozen=True)
class Calibration:
    engine: ExpertEngine
    pcie_frac: float | None
    trials: tuple[Trial, ...] = ()

    def has_tried(self, engine: ExpertEngine) -> bool:
        return engine == self.engine or any(trial.engine == engine for trial in self.trials)

    def pcie_frac_for(self, engine: ExpertEngine) -> float | None:
        own = [trial for trial in self.trials if trial.engine == engine]
        if own:
            return min(own, key=lambda trial: trial.turn_seconds).pcie_frac
        return self.pcie_frac if engine == self.engine else None


def flags(choice: Trial | Calibration) -> str:
    share = "" if choice.pcie_frac is None else f" --pcie-frac {choice.pcie_frac:g}"
    return f"--expert-engine {choice.engine}{share}"


def _path(name: str) -> Path:
    return own_path(data_folder() / name, _IS_RECORDS)


def _read(name: str) -> dict[str, Any] | None:
    """None if a newer Strata wrote the file. One that can't be read counts as empty: it can all be measured again."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError), open_to_read(_path(name)) as file:
        stored = json.load(file)
        return None if stored["format"] > _FORMAT else dict(stored["results"])
    return {}


def _write(name: str, key: str, value: dict[str, Any]) -> None:
    with suppress(OSError):  # a full disk only means that it is measured again
        data_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(lock_path((data_folder() / name).with_suffix(".lock"))):
            if (results := _read(name)) is not None:
                stored = {"format": _FORMAT, "results": results | {key: value}}
                write_atomically(_path(name), json.dumps(stored, indent=1))


def _digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]


def _share(value: Any) -> float | None:
    return None if value is None else min(max(0.0, float(value)), 1.0)


def _trial(stored: dict[str, Any]) -> Trial:
    engine, decode = ExpertEngine(stored["engine"]), float(stored["tokens_per_second"])
    prompt = stored.get("prompt_tokens_per_second")
    return Trial(engine, _share(stored["pcie_frac"]), decode, None if prompt is None else float(prompt))


class GpuRecords:
    def __init__(self, spec: ModelSpec, gpus: tuple[str, ...], build: Sequence[str] = ()) -> None:
        """`build` tells apart the native code and the driver that a self-check ran on."""
        model = [spec.shards.header.architecture, spec.shape.expert_bytes, spec.shape.bytes_per_token]
        self._calibration_key = _digest(_TIMINGS_SINCE, processor_name(), gpus, model)
        self._check_key = _digest(strata_cli.__version__, build, processor_name(), gpus, model)

    def calibration(self) -> Calibration | None:
        with suppress(KeyError, TypeError, ValueError):
            stored = (_read(_CALIBRATIONS) or {})[self._calibration_key]
            trials = tuple(map(_trial, stored["trials"]))
            return Calibration(ExpertEngine(stored["engine"]), _share(stored["pcie_frac"]), trials)
        return None

    def note_calibration(self, result: Calibration) -> None:
        _write(_CALIBRATIONS, self._calibration_key, asdict(result))

    def check_problem(self) -> str | None:
        """Why the self-check failed. Empty if it passed, and None if it has never ended."""
        with suppress(KeyError, TypeError):
            problem = (_read(_CHECKS) or {})[self._check_key]["problem"]
            return problem if isinstance(problem, str) else None
        return None

    def begin_check(self) -> None:
        """Leaves this process's id, so that a crash can be traced to the check."""
        _write(_CHECKS, self._check_key, {"problem": None, "pid": os.getpid()})

    def note_hang(self, problem: str) -> None:
        """Keeps this process's id: it is about to exit, and the parent's `record_crash` must find the record."""
        _write(_CHECKS, self._check_key, {"problem": problem, "pid": os.getpid()})

    def note_check(self, problem: str | None) -> None:
        """Empty for a pass, and None for a check that could not be finished."""
        _write(_CHECKS, self._check_key, {"problem": problem})


def record_crash(pid: int, cause: str) -> bool:
    """For a process that died while loading. Whether it died of the self-check, which then counts as failed."""
    for key, check in (_read(_CHECKS) or {}).items():
        if isinstance(check, dict) and check.get("pid") == pid and check.get("problem") != "":
            crash = None if cause == KILLED else f"it crashed ({cause})"  # a kill says nothing of the engine
            problem = check.get("problem") or crash
            _write(_CHECKS, key, {"problem": problem})
            return problem is not None
    return False
