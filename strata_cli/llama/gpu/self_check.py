"""The self-check: a few tokens' logits through Strata's GPU engine, against those of the plain path."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from strata_cli.base.child import leave
from strata_cli.base.errors import StrataError
from strata_cli.llama.context import Floats
from strata_cli.llama.failures import (
    ExpertReadError,
    KernelsError,
    LateStepError,
    OutOfMemoryError,
    PinningRefusedError,
)
from strata_cli.llama.gpu.engine import GpuEngine
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.parent.gpu_records import GpuRecords
from strata_cli.llama.parent.logit_error import LARGEST_ERROR, logit_error

# The first kind takes a long batch's path, which uploads whole layers ("staging").
# ggml replays a CUDA graph from the third step of one size.
_BATCHES = {"a prompt": (20,), "single tokens": (1,) * 7, "draft windows": (4,) * 3, "a short turn": (20,)}
_STAGED_ABOVE = 16


class CheckFailedError(Exception):
    """The message is the reason, worded to follow "failed its self-check here:"."""


def logits_by_kind(probe: Probe, engine: GpuEngine | None = None) -> dict[str, Floats]:
    """Logits for each kind of batch. With an engine, these cover cache hits, uploads, CPU misses and staging."""
    found: dict[str, Floats] = {}
    for kind, sizes in _BATCHES.items():
        with _as_checked(engine, is_staged=not found):
            found[kind] = np.concatenate([probe.read(size) for size in sizes])
    return found


@contextmanager
def _as_checked(engine: GpuEngine | None, *, is_staged: bool) -> Iterator[None]:
    if not engine:
        yield
        return
    usual, before = engine.tuning, engine.counters()
    short_batch = _STAGED_ABOVE if is_staged else usual.short_batch
    engine.tune(replace(usual, pcie_frac=0.3, short_batch=short_batch, force_odd_to_cpu=True))
    try:
        yield
    finally:
        engine.tune(usual)
    after = engine.counters()
    if is_staged and after["gpu_staged_blocks"] == before["gpu_staged_blocks"]:
        raise CheckFailedError("the GPU has no products for this model's experts")
    if not is_staged and after["gpu_staged_blocks"] != before["gpu_staged_blocks"]:
        raise CheckFailedError("this model's expert blocks can't be divided between the GPU and the CPU")


def compare(reference: dict[str, Floats], other: dict[str, Floats]) -> None:
    for kind, expected in reference.items():
        if not (error := logit_error(expected, other[kind])) <= LARGEST_ERROR:
            raise CheckFailedError(f"its logits for {kind} differ from the plain path's by {error:.0%}")


@contextmanager
def recorded(records: GpuRecords, seconds: float) -> Iterator[None]:
    """Remembers how the check ends. A hang ends the process, and the parent starts another."""

    def give_up() -> None:
        records.note_hang(f"it had not ended after {seconds:.0f} s")
        print("The GPU's self-check hung.", file=sys.stderr, flush=True)
        leave(1)

    records.begin_check()
    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    try:
        yield
    except (OutOfMemoryError, ExpertReadError, LateStepError, PinningRefusedError):
        records.note_check(None)  # these are the machine's state at the moment, and say nothing of the engine
        raise
    except (CheckFailedError, StrataError) as error:
        problem = error.reason if isinstance(error, KernelsError) else str(error).splitlines()[0].rstrip(".")
        records.note_check(problem)
        raise CheckFailedError(problem) from None
    finally:
        watchdog.cancel()
    records.note_check("")
