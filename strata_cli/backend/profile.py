"""An expert profile: how many tokens have been routed to each expert. It is a warm start for a GPU's cache."""

import json
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text, write_atomically

FORMAT = 1
_MAX_BYTES = 16 * 2**20


def read_profile(path: Path, layers: int, experts: int) -> list[list[int]]:
    advice = "Pass the profile.json from this model's pack, or leave out --expert-profile."
    text = read_text(path, _MAX_BYTES)
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT:
            raise StrataError(f"{path} is in format {stored['format']}, from a newer Strata. Update Strata to use it.")
        counts = [[int(count) for count in layer] for layer in stored["counts"]]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise StrataError(f"{path} is not an expert profile.\n{advice}") from None
    if [len(layer) for layer in counts] != [experts] * layers or not all(0 <= c < 2**63 for row in counts for c in row):
        raise StrataError(f"{path} is not for a model with {layers} layers of {experts} experts.\n{advice}")
    return counts


def write_profile(path: Path, counts: list[list[int]]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, "counts": counts}) + "\n")
