"""How far one pack's predictions are from another's, on the user's own text."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text, require_space
from strata_cli.base.folders import data_folder
from strata_cli.base.json_values import Json
from strata_cli.base.progress import Reporter
from strata_cli.llama.parent.isolated import compare_predictions, record_predictions, text_windows
from strata_cli.planning.spec import ModelSpec

DEFAULT_TOKENS = 2048
_MAX_TEXT_BYTES = 2**26
_CHARACTERS_PER_TOKEN = 32  # far more than a text averages. The rest of a long file is not tokenized.
_LONGEST_WINDOW = 4096
_BYTES_PER_LOGIT = 2


def require_one_model(first: ModelSpec, second: ModelSpec) -> None:
    def facts(spec: ModelSpec) -> dict[str, object]:
        return {
            "architecture": spec.shards.header.architecture,
            "vocabulary": spec.shape.vocabulary,
            "width": spec.shape.hidden,
            "number of layers": len(spec.shape.layers),
        }

    for (what, one), other in zip(facts(first).items(), facts(second).values(), strict=True):
        if one != other:
            raise StrataError(
                f"{first.name} and {second.name} are different models: the {what} is {one} in one and {other} in "
                "the other.\nName two packs of one model, such as two quantizations, or run `strata bench` on each."
            )


def _for_reading(spec: ModelSpec, context: int) -> ModelSpec:
    return replace(spec, options=replace(spec.options, max_context=context, parallel=1, spec=0)).without_head("")


def _perplexity(log_probabilities: NDArray[np.float64]) -> float:
    return float(np.exp(-log_probabilities.mean()))


def measure_divergence(reference: ModelSpec, other: ModelSpec, file: Path, tokens: int, reporter: Reporter) -> Json:
    """On the first `tokens` tokens of the file."""
    text = read_text(file, _MAX_TEXT_BYTES)[: tokens * _CHARACTERS_PER_TOKEN]
    context = min(s.options.max_context or min(_LONGEST_WINDOW, s.longest_context) for s in (reference, other))
    with reporter.task("Tokenizing the text"):
        windows, others_windows = (text_windows(spec, text, tokens, context) for spec in (reference, other))
    if windows != others_windows:
        raise StrataError(
            f"{reference.name} and {other.name} cut {file} into different tokens, so their predictions can't be "
            "compared.\nPack both from one source, or leave out --text."
        )
    if not (count := sum(len(window) - 1 for window in windows)):
        raise StrataError(f"{file} has too little text to predict.\nGive --text a few pages like those you work on.")
    data_folder().mkdir(parents=True, exist_ok=True)
    size = count * reference.shape.vocabulary * _BYTES_PER_LOGIT
    require_space(data_folder(), size, f"the predictions of {count:,} tokens (--text-tokens)")
    with tempfile.TemporaryDirectory(prefix="predictions-", dir=data_folder()) as folder:
        path = Path(folder, "logits")
        with reporter.task(f"Reading {count:,} tokens with {reference.name}"):
            record_predictions(_for_reading(reference, context), windows, path)
        with reporter.task(f"Reading {count:,} tokens with {other.name}"):
            rows = compare_predictions(_for_reading(other, context), windows, path)
    divergences, agreements, references_scores, others_scores = np.array(rows).T
    return {
        "text": file.name,
        "tokens": count,
        "window": context,
        "mean": float(divergences.mean()),
        "median": float(np.median(divergences)),
        "percentile_99": float(np.percentile(divergences, 99)),
        "same_likeliest_token": float(agreements.mean()),
        "perplexity": {"strata": _perplexity(references_scores), "other": _perplexity(others_scores)},
    }
