"""Which of a model's sizes suits this machine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from strata_cli.base.options import EngineOptions
from strata_cli.llama.parent.isolated import find_machine

if TYPE_CHECKING:
    from strata_cli.packs.sources import Source


def best_size(options: EngineOptions, sizes: "Sequence[Source]") -> "Source":
    from strata_cli.planning.advice import Survey  # slow to import, and a packed model doesn't need it

    return Survey(find_machine(options.rpc), options).best_size(sizes)
