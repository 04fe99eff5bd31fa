"""The self-check: each of some tokens' logits through Strata's GPU engine, against those of the plain path.

The engine goes first, and notes its routes. Where the plain path's router nearly ties, it then chooses as the engine
did. So the two differ only by rounding, and a single wrong token shows.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from strata_cli.base.child import leave
from strata_cli.base.errors import StrataError
from strata_cli.llama.context import Floats
from strata_cli.llama.failures import ExpertReadError, KernelsError, LateStepError, OutOfMemoryError
from strata_cli.llama.gpu.engine import GpuEngine
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.parent.gpu_records import GpuRecords
from strata_cli.llama.parent.logit_error import LARGEST_ERROR, token_errors

# The first two are staged: one with its misses divided, and one with whole layers uploaded ahead. Of the others, the
# first batch of each size is launched directly, and the rest are replayed.
_TURN, _PROMPT = "a turn", "a long prompt"
_BATCHES = {
    _TURN: (48,),
    _PROMPT: (40,),
    "single tokens": (1,) * 40,
    "draft windows": (4,) * 4,
    "short turns": (18,) * 2,
}
STEPS = sum(map(len, _BATCHES.values()))
_PCIE_FRAC = 0.6  # at which both the bus and the CPU have work

Logits = dict[str, Floats]  # by kind of batch


class CheckFailedError(Exception):
    """The message is the reason, worded to follow "failed its self-check here:"."""


def _read(probe: Probe, sizes: Sequence[int], engine: GpuEngine | None) -> Floats:
    if not engine:
        return np.concatenate([probe.read(size) for size in sizes])
    logits = []
    for size in sizes:
        with engine.route_log(page=probe.position):
            logits.append(probe.read(size))
    return np.concatenate(logits)


def logits_by_kind(probe: Probe, follows: GpuEngine | None = None) -> Logits:
    """To follow an engine's routes, the probe's context must have its `route_follower` for a callback."""
    return {kind: _read(probe, sizes, follows) for kind, sizes in _BATCHES.items()}


def engine_logits(probe: Probe, engine: GpuEngine) -> Logits:
    """They cover cache hits, uploads, the CPU's misses, staging and replays, whatever the cache's size."""
    found: Logits = {}
    for kind, sizes in _BATCHES.items():
        before = engine.counters()["gpu_staged_blocks"]
        with engine.forcing(_PCIE_FRAC, whole_layers=kind == _PROMPT):
            found[kind] = _read(probe, sizes, engine)
        was_staged = engine.counters()["gpu_staged_blocks"] > before
        if kind in (_TURN, _PROMPT) and not was_staged:
            raise CheckFailedError("the GPU has no products for this model's experts")
        if kind not in (_TURN, _PROMPT) and was_staged:
            raise CheckFailedError("this model's expert blocks can't be divided between the GPU and the CPU")
    return found


def problem_with(found: Logits, reference: Logits) -> str:
    """Empty if every token is right."""
    for kind, expected in reference.items():
        if not (error := token_errors(expected, found[kind]).max()) <= LARGEST_ERROR:
            return f"its logits for {kind} differ from the plain path's by up to {error:.0%}"
    return ""


@contextmanager
def watched(records: GpuRecords, seconds: float) -> Iterator[None]:
    """Remembers a failure, a crash or a hang of the engine. A hang ends the process, and the parent starts another."""

    def give_up() -> None:
        records.note_hang(f"it had not ended after {seconds:.0f} s")
        print("The GPU's self-check hung.", file=sys.stderr, flush=True)
        leave(1)

    records.begin_check()
    watchdog = threading.Timer(seconds, give_up)
    watchdog.start()
    try:
        yield
    except (OutOfMemoryError, ExpertReadError, LateStepError):
        records.note_check(None)  # these are the machine's state at the moment, and say nothing of the engine
        raise
    except (CheckFailedError, StrataError) as error:
        problem = error.reason if isinstance(error, KernelsError) else str(error).splitlines()[0].rstrip(".")
        records.note_check(problem)
        raise CheckFailedError(problem) from None
    finally:
        watchdog.cancel()
    records.note_check(None)  # until the logits have been compared
