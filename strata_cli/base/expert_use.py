"""Where experts were found. A route is one token's use of one expert."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class ExpertUse:
    gpu: float = 0  # routes, as are the next three
    ram: float = 0
    disk: float = 0
    hits: float = 0  # those in the fastest place that holds experts
    disk_bytes: float = 0  # read into RAM
    gpu_bytes: float = 0  # copied into Strata's GPU cache

    @property
    def hit_rate(self) -> float | None:
        routes = self.gpu + self.ram + self.disk
        return self.hits / routes if routes else None

    def plus(self, step: Self, share: float) -> Self:
        """Sequences that are in one step divide its use among them."""
        added = vars(step)
        return type(self)(**{name: value + added[name] * share for name, value in vars(self).items()})
