"""Log-probabilities of tokens."""

import numpy as np

from strata_cli.engine.types.events import Candidate
from strata_cli.llama.context import Floats
from strata_cli.llama.sampler import top_tokens
from strata_cli.llama.vocabulary import Vocabulary

_LOWEST = -9999.0  # JSON has no infinity


def score_token(
    logits: Floats, token: int, alternatives: int, vocabulary: Vocabulary
) -> tuple[float, tuple[Candidate, ...]]:
    peak = logits.max()
    normalizer = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def logprob(of: int) -> float:
        return max(_LOWEST, float(logits[of]) - normalizer)

    ids = top_tokens(logits, alternatives) if alternatives else np.zeros(0, np.intp)
    best = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]].tolist()
    return logprob(token), tuple(Candidate(vocabulary.piece(other), logprob(other)) for other in best)
