"""How a model would run here, told before it is downloaded. Memory and the disk are measured when first needed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.base.folders import data_folder
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import format_size
from strata_cli.llama.parent.in_child import in_child
from strata_cli.llama.parent.isolated import find_machine, memory_bandwidth
from strata_cli.packs.sources import Source
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import DISK, Part, Plan, make_plan
from strata_cli.planning.shape import ModelShape
from strata_cli.planning.speed import GPU_BYTES_PER_SECOND, SpeedRange, estimate_speed

if TYPE_CHECKING:
    from strata_cli.planning.advice import Survey


@in_child("measuring the disk")
def disk_bandwidth(place: Path) -> float:
    from strata_cli.llama.measure import bandwidth

    return bandwidth.disk_bandwidth(place)


@dataclass(frozen=True)
class Prospect:
    speed: SpeedRange
    experts_on_disk: int  # bytes

    def __str__(self) -> str:
        estimate = f"An estimate: {self.speed} tokens a second."
        if self.experts_on_disk:
            return f"{estimate} {format_size(self.experts_on_disk)} of its experts would stay on disk, which is slow."
        return estimate


class Outlook:
    def __init__(self, machine: Machine, options: EngineOptions) -> None:
        self._machine, self._options = machine, options
        self._disks: dict[int, float] = {}  # bytes a second, by device

    @cached_property
    def _memory(self) -> float:
        return memory_bandwidth(self._options.threads or self._machine.cores)

    def _disk(self, weights: Path | None) -> float:
        """Of the drive that has the weights, or else the one that they would be downloaded to."""
        place = weights or next(folder for folder in (data_folder(), *data_folder().parents) if folder.exists())
        if (device := place.stat().st_dev) not in self._disks:
            self._disks[device] = disk_bandwidth(place)
        return self._disks[device]

    def of_plan(self, shape: ModelShape, plan: Plan, weights: Path | None) -> Prospect:
        on_disk = plan.size(Part.EXPERTS, DISK)
        speed = estimate_speed(shape, plan, self._machine, self._memory, self._disk(weights) if on_disk else None)
        return Prospect(speed, on_disk)

    def of_source(self, source: Source) -> Prospect:
        """Raises StrataError if it wouldn't run."""
        shape = _survey(self._machine, self._options).shape_of(source)
        return self.of_plan(shape, make_plan(shape, self._machine, self._options), source.weights)

    @property
    def basis(self) -> str:
        """What the estimates so far rest on."""
        measured = [f"memory reads {format_size(self._memory)}/s"]
        measured += [f"a disk {format_size(speed)}/s" for speed in self._disks.values()]
        text = f"It is for one short chat with no drafting. Measured here: {', '.join(measured)}."
        if any(gpu.integrated for gpu in self._machine.gpus):
            return f"{text} The GPU is not measured: it is assumed to read memory as fast as the CPU does."
        if self._machine.gpus:
            assumed = f"{GPU_BYTES_PER_SECOND / 1e9:.0f} GB/s"
            return f"{text} The GPU is not measured: it is assumed to read {assumed}, and yours may be far from that."
        return text


def _survey(machine: Machine, options: EngineOptions) -> "Survey":
    from strata_cli.planning.advice import Survey  # slow to import, and a packed model doesn't need it

    return Survey(machine, options)


def describe_outlook(options: EngineOptions, source: Source) -> str:
    machine = find_machine(options.rpc)
    outlook = Outlook(machine, options)
    try:
        if need := _survey(machine, options).encoder_need(source):
            return str(need)
        return f"{outlook.of_source(source)}\n{outlook.basis}"
    except StrataError as error:
        return f"Its speed can't be estimated. {error}"
