"""What the GPU engine's tests do inside a model's process. Each scene gets a process of its own."""

import ctypes
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import numpy as np
import psutil

from tests.support.program import eventually
from tests.support.tiny import CHAIN


def play(scene, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(scene, *arguments).result()


def _device():
    device = ctypes.CDLL(os.environ["GGML_BACKEND_PATH"])
    device.test_gpu_synchronizations.restype = device.test_gpu_take_peak.restype = ctypes.c_uint64
    return device


class _Loaded:
    def __init__(self, spec):
        from strata_cli.llama.model import Model

        self.model, self.position = Model(spec, lambda _: None), 0

    def step(self, count):
        """The logits of the last four tokens at most."""
        from strata_cli.llama.context import Chunk

        tokens = [(self.position + offset) % 251 for offset in range(count)]
        self.model.context.decode([Chunk(0, self.position, tokens, min(count, 4))])
        self.position += count
        self.model.tiers.after_step()
        return np.array([self.model.context.logits(row) for row in range(count)[-4:]])


def steps(spec, sizes):
    """The logits of batches of these sizes, the counters after each, and the model's description."""
    loaded, logits, counters = _Loaded(spec), [], []
    for size in sizes:
        logits.append(loaded.step(size))
        counters.append(loaded.model.tiers.counters())
    return np.concatenate(logits), counters, loaded.model.info()


def synchronizations_in_a_step(spec):
    loaded = _Loaded(spec)
    for _ in range(4):
        loaded.step(1)
    before = _device().test_gpu_synchronizations()
    loaded.step(1)
    return _device().test_gpu_synchronizations() - before, loaded.model.tiers.counters()


def peak_and_plan(spec, sizes):
    loaded = _Loaded(spec)
    for size in sizes:
        loaded.step(size)
    return _device().test_gpu_take_peak(0), loaded.model.plan


def head_at_work(spec):
    """The bytes that go to the GPU while the head reads a long prompt, and the head's first guesses after it."""
    from strata_cli.llama.context import Chunk

    model = _Loaded(spec).model
    chunks = [Chunk(0, 0, model.vocabulary.encode((CHAIN * 9)[:500]), 1)]
    model.context.decode(chunks)
    before = model.tiers.counters()["gpu_bytes"]
    model.head.mirror(chunks)
    read = model.tiers.counters()["gpu_bytes"]
    guesses = [token for token, _ in islice(model.head.guesses(0, 500, ord(CHAIN[500 % len(CHAIN)])), 3)]
    model.tiers.after_step()
    return read - before, model.tiers.counters()["gpu_bytes"] - read, model.vocabulary.decode(guesses)


def late_step(spec):
    """The failure, and the logits of a first step before and after it."""
    from strata_cli.llama.failures import LateStepError

    loaded, failure = _Loaded(spec), None
    before = loaded.step(4)
    _device().test_gpu_lose_patience(3)
    try:
        loaded.step(1)
    except LateStepError as error:
        failure = str(error)
    loaded.model.context.truncate(0, 0)
    loaded.position = 0
    return failure, before, loaded.step(4)


def activity_while_idle(spec):
    """In a second of idleness, how often another thread is seen running, and how often any of them wakes."""

    def others():
        threads = psutil.Process().threads()
        return [psutil.Process(thread.id) for thread in threads if thread.id != threading.get_native_id()]

    def running():
        return sum(thread.status() == psutil.STATUS_RUNNING for thread in others())

    def wakings():
        return sum(thread.num_ctx_switches().voluntary for thread in others())

    loaded = _Loaded(spec)
    loaded.step(8)
    eventually(lambda: not running())
    before, sightings = wakings(), 0
    for _ in range(20):
        time.sleep(0.05)
        sightings += running()
    return sightings, wakings() - before


def start_with_late_steps(spec, count):
    """The model's description, after a start in which the first `count` steps through the engine were late."""
    from strata_cli.llama.gpu.engine import GpuEngine
    from strata_cli.llama.measure.probe import Probe

    run, delays = Probe._run, iter(range(count))

    def delayed(probe, *arguments):
        if isinstance(probe._tiers.gpu, GpuEngine) and len(arguments[0]) == 1 and next(delays, None) is not None:
            _device().test_gpu_lose_patience(1)
        return run(probe, *arguments)

    Probe._run = delayed
    return _Loaded(spec).model.info()


def start_with_a_failed_read_in_llamas_trial(spec):
    from strata_cli.llama.failures import ExpertReadError
    from strata_cli.llama.gpu import start

    time_fractions = start.time_fractions

    def failing(probe, engine, *arguments):
        if engine == "llama":
            raise ExpertReadError("can't read an expert")
        return time_fractions(probe, engine, *arguments)

    start.time_fractions = failing
    _Loaded(spec)


def impatient_start(spec):
    from strata_cli.llama.gpu import start as gpu_start

    gpu_start._PATIENCE_SECONDS = 0.5
    _Loaded(spec)
