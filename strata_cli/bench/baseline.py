"""Whether ggml was built for this processor. A prebuilt one may use less of it, which flatters Strata's kernels."""

from collections.abc import Mapping, Sequence

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from strata_cli.planning.machine import Installation

# ggml's name for a set of instructions, and numpy's.
_SETS = {
    "AVX": "AVX",
    "AVX2": "AVX2",
    "FMA": "FMA3",
    "F16C": "F16C",
    "AVX512": "AVX512_SKX",
    "AVX512_VBMI": "AVX512VBMI",
    "AVX512_VNNI": "AVX512VNNI",
    "DOTPROD": "ASIMDDP",
    "FP16_VA": "ASIMDHP",
}
# numpy asks the processor, on every system.
_PROCESSOR: Mapping[str, bool] = _multiarray_umath.__cpu_features__


def unused_instructions(found: Installation, processor: Mapping[str, bool] = _PROCESSOR) -> list[str]:
    """The sets that the processor has and ggml was built without, by ggml's names."""
    present = [name for name, known_as in _SETS.items() if processor.get(known_as)]
    if "AVX-VNNI" in found.kernels:  # which numpy doesn't look for
        present.append("AVX_VNNI")
    return [name for name in present if name not in found.features.split()]


def describe_generic(unused: Sequence[str]) -> str:
    return (
        f"The baseline is a generic build of ggml, without this processor's {', '.join(unused)}. That flatters Strata. "
        "For a fair comparison, run the set-up with STRATA_WHEELS=none, which builds llama.cpp here."
    )
