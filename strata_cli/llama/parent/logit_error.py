"""How far apart two paths' logits may be. It loads no native code."""

import numpy as np
from numpy.typing import NDArray

LARGEST_ERROR = 0.2


def token_errors(reference: NDArray[np.float32], other: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each token, the size of the difference over the logits' own spread."""
    is_comparable = (np.isfinite(reference) == np.isfinite(other)).all(axis=1)
    reference, other = (np.nan_to_num(logits, posinf=0, neginf=0) for logits in (reference, other))
    return np.where(is_comparable, (reference - other).std(axis=1) / (reference.std(axis=1) + 1e-20), np.inf)


def logit_error(reference: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    """The median token's, for paths that each chose their own routes: rounding can send a token to another expert."""
    errors = token_errors(reference, other)
    return float(np.median(errors) if np.isfinite(errors).all() else np.inf)
