"""A model's raw logits for a text, from a process of their own: ggml's registry of backends is one per process."""

import itertools
import pickle
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tests.support.program import ROOT


def logits_of(spec, text, batch, most_tokens=10**9):
    """Returns the logits, the tiers' counters, and llama.cpp's log of its expert cache."""
    return logits_of_each([spec], text, batch, most_tokens)[0]


def logits_of_each(specs, text, batch, most_tokens=10**9):
    """`batch` is a size, or sizes to take in turn."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        job = pickle.dumps((result, specs, text, batch, most_tokens))
        subprocess.run([sys.executable, "-m", __name__], input=job, cwd=ROOT, check=True)
        return pickle.loads(result.read_bytes())


def _compute(spec, text, batch, most_tokens):
    from strata_cli.llama.context import Chunk
    from strata_cli.llama.library import llama
    from strata_cli.llama.model import Model

    model, rows, window = Model(spec, lambda _: None), [], spec.options.max_context
    tokens = model.vocabulary.encode(text)[:most_tokens]
    sizes = itertools.cycle(np.atleast_1d(batch).tolist())
    while (start := len(rows)) < len(tokens):
        model.context.truncate(0, start % window)
        chunk = tokens[start : start + next(sizes)]
        model.context.decode([Chunk(0, start % window, chunk, len(chunk))])
        model.tiers.after_step()
        rows += [model.context.logits(index).copy() for index in range(len(chunk))]
    lines = []
    callback = llama.llama_log_callback(lambda _, line, __: lines.append(line.decode(errors="replace")))
    llama.llama_log_set(callback, None)
    model.context.close()
    found = re.findall(r"hits = (\d+), misses = (\d+) \((\d+) on the CPU", "".join(lines))
    cache = np.array(found, int).sum(axis=0).tolist() if found else None
    return np.array(rows), model.tiers.counters(), cache


def _compute_apart(*arguments):
    import strata_cli.llama.model  # noqa: F401  (once, where the system can fork)

    with ProcessPoolExecutor(1) as process:
        return process.submit(_compute, *arguments).result()


if __name__ == "__main__":
    path, models, *arguments = pickle.load(sys.stdin.buffer)
    path.write_bytes(pickle.dumps([_compute_apart(spec, *arguments) for spec in models]))
