"""How far apart two paths' logits may be. It loads no native code."""

import numpy as np
from numpy.typing import NDArray

LARGEST_ERROR = 0.2  # on Granite, rounding makes up to 0.06, and lost rows 0.5 or more


def logit_error(reference: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    """The size of the difference, over the logits' own spread.

    It is the median over the tokens, since rounding alone can send a token to another expert.
    """
    if not np.array_equal(np.isfinite(reference), np.isfinite(other)):
        return float("inf")
    reference, other = (np.nan_to_num(logits, posinf=0, neginf=0) for logits in (reference, other))
    return float(np.median((reference - other).std(axis=1) / (reference.std(axis=1) + 1e-20)))
