"""Quantizations: their names in files' names, and those that a converted model can be given."""

import re

from strata_cli.base.errors import StrataError
from strata_cli.packs.shards import model_stem

# llama.cpp's file type, and roughly the bits per weight. Types that need an importance matrix are left out.
QUANTS = {
    "F16": (1, 16.0), "Q8_0": (7, 8.5), "Q6_K": (18, 6.6), "Q5_K_M": (17, 5.7), "Q5_K_S": (16, 5.6),
    "Q5_0": (8, 5.6), "Q4_K_M": (15, 4.9), "Q4_K_S": (14, 4.7), "Q4_0": (2, 4.7), "IQ4_NL": (25, 4.7),
    "IQ4_XS": (30, 4.5), "MXFP4_MOE": (38, 4.7), "Q3_K_M": (12, 4.0), "IQ3_S": (26, 3.7), "Q2_K": (10, 3.2),
    "Q2_0": (41, 2.6),
}  # fmt: skip

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}){0,2}|BF16|FP?16|FP?32|[MN][XV]FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_SMALL_MODEL_BYTES = 10**10  # at 16 bits a weight: 5 billion parameters


def quant_of(path: str) -> str:
    """The last quantization that a path names, or else the file's name."""
    found = _QUANT.findall(path)
    return str(found[-1].upper()) if found else model_stem(path.rsplit("/", 1)[-1])


def choose_quant(asked: str | None, source_bytes: int) -> str:
    if asked is None:
        return "Q8_0" if source_bytes <= _SMALL_MODEL_BYTES else "Q4_K_M"
    if asked.upper() not in QUANTS:
        raise StrataError(f"Strata can't quantize to {asked}.\nChoose one of: {', '.join(QUANTS)}.")
    return asked.upper()


def quantized_size(source_bytes: int, quant: str) -> int:
    return int(source_bytes * QUANTS[quant][1] / 16)
