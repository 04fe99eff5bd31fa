"""The pinned memory that Strata's GPU engine takes for itself, on each GPU that it runs on."""

from dataclasses import dataclass

from strata_cli.planning.layout import MIB, MOST_OUTPUTS, SHORT_BATCH
from strata_cli.planning.shape import ModelShape

# The CPU's share of a staged block. So many routes take it about as long as a slow bus needs for the other experts.
_CPU_ROUTES_PER_EXPERT = 32
_SMALL_INPUT_BYTES = 64  # for each route, beside its input and its result: a block may also read a scale or two


@dataclass(frozen=True)
class EngineBuffers:
    batch_routes: int  # the most in a block
    cpu_routes: int  # the most of those that the CPU may be given
    route_bytes: int  # of one route's inputs and result together
    bounce_bytes: int = 32 * MIB  # for uploads of experts that aren't pinned

    @property
    def size(self) -> int:
        """Without the lists of routes, which take about a megabyte."""
        return self.cpu_routes * self.route_bytes + self.bounce_bytes


def engine_buffers(shape: ModelShape, prefill: int) -> EngineBuffers:
    batch_routes = max(prefill, MOST_OUTPUTS) * shape.experts_used
    head_routes = SHORT_BATCH * shape.experts_used  # a draft head's batches are never staged, so each route needs a row
    cpu_routes = min(batch_routes, max(_CPU_ROUTES_PER_EXPERT * shape.experts, head_routes))
    return EngineBuffers(batch_routes, cpu_routes, 2 * 4 * shape.hidden + _SMALL_INPUT_BYTES)
