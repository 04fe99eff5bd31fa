"""steps.py MODEL SIZES [OPTION=VALUE ...]: runs batches of these sizes, such as 1x8,4x4,600, and prints what each cost.

Run it after `. OUT/activate`. The options are the engine's, such as expert_cache=500.
"""

import ast
import os
import sys
import tempfile
from contextlib import suppress

from strata_cli.planning.plan import describe_plan
from tests.support.engines import spec_of
from tests.support.gpu_scenes import steps

LEVELS = ("vram", "peak_vram", "pool", "pinned")


def shown(counters: dict[str, int]) -> str:
    def figure(name: str, value: int) -> str:
        return f"{value / 2**20:.2f}M" if "bytes" in name or name in LEVELS else str(value)

    return " ".join(f"{name}={figure(name, value)}" for name, value in counters.items())


def parsed(name: str, text: str) -> object:
    with suppress(ValueError, SyntaxError):
        return text if name == "expert_cache" else ast.literal_eval(text)
    return text


def main(model: str, batches: str, *settings: str) -> None:
    options = {name: parsed(name, text) for name, text in (setting.split("=") for setting in settings)}
    repeats = (part.partition("x") for part in batches.split(","))
    sizes = [int(size) for size, _, times in repeats for _ in range(int(times or 1))]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("STUB_CUDA_REPORTS", folder)
        found = steps(spec_of(model, **options), sizes)
    print(f"engine: {found.info.plan.expert_engine}", *found.info.notices, *describe_plan(found.info.plan), sep="\n")
    for size, cost in zip(sizes, found.costs, strict=True):
        print(f"{size}: {shown(cost)}")
    print("at the end:", shown({name: found.totals[name] for name in LEVELS}))


if __name__ == "__main__":
    main(*sys.argv[1:])
