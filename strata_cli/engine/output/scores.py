"""Log-probabilities of tokens."""

import math

import numpy as np

from strata_cli.base.errors import EngineError
from strata_cli.engine.types.events import Candidate
from strata_cli.llama.context import Floats
from strata_cli.llama.sampler import top_tokens
from strata_cli.llama.vocabulary import Vocabulary

_LOWEST = -9999.0  # JSON has no infinity


class BrokenScoresError(EngineError):
    """The model's logits are NaN or infinite."""


def check_logits(logits: Floats) -> None:
    if not math.isfinite(logits.max()):  # one NaN makes the maximum NaN
        raise BrokenScoresError(
            "The model's scores are not numbers (NaN). Its weights are most likely damaged, or else a GPU is faulty.\n"
            "Run `strata models verify`. If the files are whole, try --kv f16, and then --backend ggml."
        )


def score_token(
    logits: Floats, token: int, alternatives: int, vocabulary: Vocabulary
) -> tuple[float, tuple[Candidate, ...]]:
    peak = logits.max()
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def logprob(of: int) -> float:
        return max(_LOWEST, float(logits[of]) - normalizer)

    ids = top_tokens(logits, alternatives) if alternatives else np.zeros(0, np.intp)
    best = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]].tolist()
    return logprob(token), tuple(Candidate(vocabulary.piece(other), logprob(other), other) for other in best)
