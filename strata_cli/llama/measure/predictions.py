"""What a model predicts at each token of a text, kept in a file so that two models need never be loaded at once."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.errors import StrataError
from strata_cli.llama.context import Chunk
from strata_cli.llama.model import Model
from strata_cli.llama.vocabulary import load_vocabulary
from strata_cli.planning.plan import MOST_OUTPUTS
from strata_cli.planning.spec import ModelSpec

Windows = Sequence[Sequence[int]]  # each is read from an empty context, and all but its first token are predicted

_LOWEST_LOGIT = -500  # below the likeliest token's. It stands for any that is lower, or is minus infinity.


def cut_into_windows(spec: ModelSpec, text: str, predictions: int, context: int) -> Windows:
    vocabulary = load_vocabulary(spec.shards.paths)
    start = [vocabulary.bos] if vocabulary.wants_bos else []
    tokens = vocabulary.encode_plain(text)[: predictions + 1 - len(start)]
    step = context - 1
    # With no BOS to start from, a window begins with the last token of the one before.
    firsts = range(0, len(tokens) + len(start) - 1, step)
    return [start + tokens[first : first + context - len(start)] for first in firsts]


def _predictions(spec: ModelSpec, windows: Windows) -> Iterator[tuple[NDArray[np.float16], int]]:
    """Logits, and the token that really follows. With the largest at 0, 16 bits are finest where it matters."""
    model = Model(spec, lambda _: None)
    for window in windows:
        model.context.truncate(0, 0)
        for start in range(0, len(window) - 1, MOST_OUTPUTS):
            following = window[start + 1 : start + 1 + MOST_OUTPUTS]
            try:
                model.context.decode([Chunk(0, start, window[start : start + len(following)], len(following))])
                model.context.logits(0)  # which waits for the GPU
            finally:  # llama.cpp knows only that a step failed, and the kernels know why
                model.tiers.after_step()
            for row, token in enumerate(following):
                logits = model.context.logits(row)
                if not np.isfinite(largest := logits.max()):
                    raise StrataError(f"{spec.name} gives scores that are NaN or infinite.\nPack it again.")
                yield np.maximum(logits - largest, _LOWEST_LOGIT).astype(np.float16), token


def _log_probabilities(logits: NDArray[np.float16]) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    return wide - float(np.log(np.exp(wide).sum()))


def record(spec: ModelSpec, windows: Windows, path: Path) -> None:
    try:
        with path.open("wb") as file:
            for logits, _ in _predictions(spec, windows):
                file.write(logits.tobytes())
    except OSError as error:
        raise StrataError(f"Can't write {path}: {error.strerror}.\nFree some space, or lower --text-tokens.") from None


def compare(spec: ModelSpec, windows: Windows, path: Path) -> list[tuple[float, ...]]:
    """A row for each token: the KL divergence from the recorded model, whether the two have one likeliest token, and
    the log-probability of the real token to the recorded model and to this one."""
    rows: list[tuple[float, ...]] = []
    with path.open("rb") as file:
        for logits, token in _predictions(spec, windows):
            recorded = _log_probabilities(np.frombuffer(file.read(logits.nbytes), np.float16))
            own = _log_probabilities(logits)
            divergence = (np.exp(recorded) * (recorded - own)).sum()
            rows.append((divergence, float(recorded.argmax() == own.argmax()), recorded[token], own[token]))
    return rows
