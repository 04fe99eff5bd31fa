"""A model's raw logits for a text, from a process of their own: ggml's registry of backends is one per process."""

import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support.program import ROOT


def logits_of(spec, text, batch, most_tokens=10**9):
    """Returns the logits, the tiers' counters, and llama.cpp's log of its expert cache."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        job = pickle.dumps((spec, text, batch, most_tokens, result))
        subprocess.run([sys.executable, "-m", __name__], input=job, cwd=ROOT, check=True)
        return pickle.loads(result.read_bytes())


def _compute(spec, text, batch, most_tokens, result):
    from strata_cli.llama.context import Chunk
    from strata_cli.llama.library import llama
    from strata_cli.llama.model import Model

    model, rows, window = Model(spec, lambda _: None), [], spec.options.max_context
    tokens = model.vocabulary.encode(text)[:most_tokens]
    for start in range(0, len(tokens), batch):
        model.context.truncate(0, start % window)
        chunk = tokens[start : start + batch]
        model.context.decode([Chunk(0, start % window, chunk, len(chunk))])
        model.tiers.after_step(len(chunk))
        rows += [model.context.logits(index).copy() for index in range(len(chunk))]
    lines = []
    callback = llama.llama_log_callback(lambda _, line, __: lines.append(line.decode(errors="replace")))
    llama.llama_log_set(callback, None)
    model.context.close()
    found = re.findall(r"hits = (\d+), misses = (\d+) \((\d+) on the CPU", "".join(lines))
    cache = np.array(found, int).sum(axis=0).tolist() if found else None
    result.write_bytes(pickle.dumps((np.array(rows), model.tiers.counters(), cache)))


if __name__ == "__main__":
    _compute(*pickle.load(sys.stdin.buffer))
