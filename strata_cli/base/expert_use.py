"""Where experts were found. A route is one token's use of one expert."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class ExpertUse:
    """A figure that was not counted is None, and so is any sum that it is part of."""

    gpu: float | None = 0  # routes, as are the next three
    ram: float | None = 0
    disk: float | None = 0
    hits: float | None = 0  # those in the fastest place that holds experts
    disk_bytes: float | None = 0  # read into RAM
    gpu_bytes: float | None = 0  # copied into a GPU's cache

    @property
    def hit_rate(self) -> float | None:
        if self.gpu is None or self.ram is None or self.disk is None or self.hits is None:
            return None
        routes = self.gpu + self.ram + self.disk
        return self.hits / routes if routes else None

    def plus(self, step: Self, share: float) -> Self:
        """Adds `share` of a step's figures: the sequences in one step divide them among themselves."""
        added = vars(step)
        sums = {
            name: None if value is None or added[name] is None else value + added[name] * share
            for name, value in vars(self).items()
        }
        return type(self)(**sums)


UNCOUNTED = ExpertUse(None, None, None, None, None, None)
