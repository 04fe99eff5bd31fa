"""What has been found out about a model on this machine's GPUs. It loads no native code, so the parent can use it."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from filelock import FileLock

import strata_cli
from strata_cli.base.files import write_atomically
from strata_cli.base.folders import data_folder
from strata_cli.planning.machine import processor_name
from strata_cli.planning.spec import ModelSpec

_FORMAT = 1
_CALIBRATIONS, _CHECKS = "calibration.json", "gpu-checks.json"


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

    def pcie_frac_for(self, engine: str) -> float | None:
        own = [trial for trial in self.trials if trial.engine == engine]
        if own:
            return max(own, key=lambda trial: trial.tokens_per_second).pcie_frac
        return self.pcie_frac if engine == self.engine else None


def flags(choice: Trial | Calibration) -> str:
    share = "" if choice.pcie_frac is None else f" --pcie-frac {choice.pcie_frac:g}"
    return f"--expert-engine {choice.engine}{share}"


def _read(name: str) -> dict[str, Any] | None:
    """None if a newer Strata wrote the file. One that can't be read counts as empty: it can all be measured again."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads((data_folder() / name).read_bytes())
        return None if stored["format"] > _FORMAT else dict(stored["results"])
    return {}


def _write(name: str, key: str, value: dict[str, Any]) -> None:
    path = data_folder() / name
    with suppress(OSError):  # a full disk only means that it is measured again
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (results := _read(name)) is not None:
                write_atomically(path, json.dumps({"format": _FORMAT, "results": results | {key: value}}, indent=1))


def _share(value: Any) -> float | None:
    return None if value is None else min(max(0.0, float(value)), 1.0)


class GpuRecords:
    def __init__(self, spec: ModelSpec, gpus: tuple[str, ...]) -> None:
        model = [spec.shards.header.architecture, spec.shape.expert_bytes, spec.shape.bytes_per_token]
        identity = json.dumps([strata_cli.__version__, processor_name(), gpus, model])
        self._key = hashlib.sha256(identity.encode()).hexdigest()[:24]

    def _stored(self, name: str) -> Any:
        return (_read(name) or {})[self._key]

    def calibration(self) -> Calibration | None:
        with suppress(KeyError, TypeError, ValueError):
            stored = self._stored(_CALIBRATIONS)
            trials = (
                Trial(trial["engine"], _share(trial["pcie_frac"]), float(trial["tokens_per_second"]))
                for trial in stored["trials"]
            )
            return Calibration(stored["engine"], _share(stored["pcie_frac"]), tuple(trials))
        return None

    def note_calibration(self, result: Calibration) -> None:
        _write(_CALIBRATIONS, self._key, asdict(result))

    def check_problem(self) -> str | None:
        """Why the self-check failed. Empty if it passed, and None if it has never ended."""
        with suppress(KeyError, TypeError):
            problem = self._stored(_CHECKS)["problem"]
            return problem if isinstance(problem, str) else None
        return None

    def note_check(self, problem: str | None) -> None:
        """None is written as the check begins, so that a crash can be traced to it."""
        _write(_CHECKS, self._key, {"problem": problem, "pid": os.getpid()})


def record_crash(pid: int, cause: str) -> bool:
    """For a process that died while loading. Whether it died of the self-check, which then counts as failed."""
    for key, check in (_read(_CHECKS) or {}).items():
        if isinstance(check, dict) and check.get("pid") == pid and check.get("problem") != "":
            _write(_CHECKS, key, {"problem": check.get("problem") or f"it crashed ({cause})"})
            return True
    return False
