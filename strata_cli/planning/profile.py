"""An expert profile: how many tokens have been routed to each expert. It is a warm start for the caches."""

import errno
import json
import os
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text, write_atomically
from strata_cli.base.ownership import is_own
from strata_cli.packs.header import Header
from strata_cli.packs.manifest import is_profile

FORMAT = 1
_MAX_BYTES = 16 * 2**20


class NewerProfileError(StrataError):
    """It can't be read here, and must not be overwritten."""


def model_name(header: Header) -> str:
    """The same for every quantization of a model, since they route alike."""
    return f"{header.architecture} {header.metadata.get('general.name', '')}".strip()


def read_profile(path: Path, model: str, layers: int, experts: int) -> list[list[int]]:
    advice = "Pass the profile.json from this model's pack, or leave out --expert-profile."
    text = read_text(path, _MAX_BYTES)
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT:
            raise NewerProfileError(
                f"{path} is in format {stored['format']}, from a newer Strata. Update Strata to use it."
            )
        owner, counts = str(stored["model"]), [[int(count) for count in layer] for layer in stored["counts"]]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise StrataError(f"{path} is not an expert profile.\n{advice}") from None
    if owner != model:
        raise StrataError(f"{path} is for {owner[:100]}, and this model is {model[:100]}.\n{advice}")
    if [len(layer) for layer in counts] != [experts] * layers or not all(0 <= c < 2**63 for row in counts for c in row):
        raise StrataError(f"{path} is not for a model with {layers} layers of {experts} experts.\n{advice}")
    return counts


def write_profile(path: Path, model: str, counts: list[list[int]]) -> None:
    """Raises OSError if it can't be written, as when a file that is no profile has the name."""
    if not path.parent.is_dir():  # making it again would keep the name of a removed or renamed pack taken
        raise FileNotFoundError(errno.ENOENT, "Its folder is gone", str(path))
    if os.path.lexists(path) and not is_own(path, is_profile):
        raise FileExistsError(errno.EEXIST, "Not an expert profile", str(path))
    write_atomically(path, json.dumps({"format": FORMAT, "model": model, "counts": counts}) + "\n")
