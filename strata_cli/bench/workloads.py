"""What is timed, always by the caller's clock. A seed gives both sides the same request, and each round a new one."""

import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool

from strata_cli.bench.subjects import Outcome, Subject

_SUBJECTS = ("lighthouses", "coffee", "volcanoes", "maps", "clocks", "wolves", "bridges", "paper", "tides", "salt")
_CHUNK = 512
_DEPTHS = (0, 1024, 3072)
_STREAMS = 4
# Keeps a core busy until its input closes, so that it can't outlive the benchmark.
_BUSY_PROGRAM = """import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
print(flush=True)
while True: pass"""
_CODE = """class Inventory:
    def __init__(self):
        self.stock = {}

    def add(self, name, amount):
        if amount <= 0:
            raise ValueError("amount must be positive")
        self.stock[name] = self.stock.get(name, 0) + amount

    def remove(self, name, amount):
        if self.stock.get(name, 0) < amount:
            raise KeyError(f"not enough of {name}")
        self.stock[name] -= amount

    def total(self):
        return sum(self.stock.values())
"""


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str  # "tok/s", or a time, of which less is better
    run: Callable[[Subject, int], float]
    context: int = 512  # that it needs


def _timed(call: Callable[[], Outcome]) -> tuple[float, Outcome]:
    start = time.perf_counter()
    outcome = call()
    return time.perf_counter() - start, outcome


def _essay(subject: Subject, seed: int, tokens: int) -> Outcome:
    return subject.complete(f"The history of {_SUBJECTS[seed % len(_SUBJECTS)]} begins", tokens, seed)


def _noise(vocabulary: int, seed: int, count: int) -> list[int]:
    """Random ids share no prefix with anything cached, and have the same length in every tokenizer."""
    return random.Random(seed).choices(range(min(300, vocabulary // 2), min(4000, vocabulary)), k=count)


def decode(subject: Subject, seed: int, tokens: int = 128) -> float:
    _essay(subject, seed, 1)
    seconds, outcome = _timed(lambda: _essay(subject, seed, tokens))
    return outcome.output_tokens / seconds


def _prefill(vocabulary: int, depth: int, subject: Subject, seed: int) -> float:
    # One token more, so that a hybrid's checkpoint, which is just before a prompt's end, falls at the depth.
    prefix = _noise(vocabulary, depth, depth + 1) if depth else []
    if prefix:
        subject.complete(prefix, 1, seed)
    return _CHUNK / _timed(lambda: subject.complete(prefix[:depth] + _noise(vocabulary, seed, _CHUNK), 1, seed))[0]


def _first_token(vocabulary: int, cached: bool, subject: Subject, seed: int) -> float:
    prompt = _noise(vocabulary, seed, 256)
    if cached:
        subject.complete(prompt, 1, seed)
    return 1000 * _timed(lambda: subject.complete(prompt, 1, seed))[0]


def _parallel(subject: Subject, seed: int) -> float:
    start = time.perf_counter()
    with ThreadPool(_STREAMS) as pool:
        outcomes = pool.map(lambda stream: _essay(subject, seed + stream, 64), range(_STREAMS))
    return sum(outcome.output_tokens for outcome in outcomes) / (time.perf_counter() - start)


def _code_edit(subject: Subject, seed: int) -> float:
    message = (
        f"```python\n{_CODE}```\nRename `stock` to `items{seed % 100}`. Reply with the whole class and nothing else."
    )
    subject.chat(message, 1)
    seconds, outcome = _timed(lambda: subject.chat(message, 160))
    return outcome.output_tokens / seconds


def _beside_a_busy_program(run: Callable[[Subject, int], float], subject: Subject, seed: int) -> float:
    command = [sys.executable, "-I", "-c", _BUSY_PROGRAM]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as program:
        assert program.stdout
        program.stdout.readline()
        return run(subject, seed)


def workloads(vocabulary: int) -> list[Workload]:
    return [
        Workload("decode", "tok/s", decode),
        *(
            Workload(
                f"prefill at depth {d}" if d else "prefill", "tok/s", partial(_prefill, vocabulary, d), d + _CHUNK + 8
            )
            for d in _DEPTHS
        ),
        Workload("first token, cold", "ms", partial(_first_token, vocabulary, False)),
        Workload("first token, cached", "ms", partial(_first_token, vocabulary, True)),
        Workload(f"parallel, {_STREAMS} streams", "tok/s", _parallel),
        Workload("code edit", "tok/s", _code_edit, 1024),
        Workload("busy decode", "tok/s", partial(_beside_a_busy_program, partial(decode, tokens=64))),
        Workload(
            "busy prefill", "tok/s", partial(_beside_a_busy_program, partial(_prefill, vocabulary, 0)), _CHUNK + 8
        ),
    ]
