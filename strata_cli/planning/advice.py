"""Which models would suit this machine, judged before anything is downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import format_size
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import STARTER_MODEL, ChoiceNeededError, Packer
from strata_cli.packs.sources import Source
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import DISK, Part, make_plan
from strata_cli.planning.shape import ModelShape, model_shape

# The least capable first. Sizes and file names are read from the Hub, since publishers change them.
CATALOGUE: Sequence[tuple[str, str | None]] = (
    (STARTER_MODEL, None),
    ("ggml-org/gpt-oss-20b-GGUF", None),
    ("unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "UD-Q4_K_XL"),
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", None),
)


@dataclass(frozen=True)
class Offer:
    reference: str  # what to pass to `strata pack`
    download: str
    placement: str
    runs: bool = False
    runs_well: bool = False  # with no experts on disk


@dataclass(frozen=True)
class Survey:
    machine: Machine
    options: EngineOptions

    @property
    def description(self) -> str:
        gpus = ", ".join(f"{gpu.description} ({format_size(gpu.free)} free)" for gpu in self.machine.gpus)
        ram = format_size(self.machine.ram)
        return f"This machine: {ram} of RAM free, {self.machine.cores} cores, {gpus or 'no GPU'}."

    def shape_of(self, source: Source) -> ModelShape:
        return model_shape(source.headers(), None, source.companion_size)

    def offer(self, source: Source) -> Offer:
        reference, download = f"{source.origin}:{source.quant}", format_size(source.download_size())
        try:
            plan = make_plan(self.shape_of(source), self.machine, self.options)
        except StrataError as error:
            return Offer(reference, download, str(error).partition("\n")[0])
        sizes = (
            f"{place} {format_size(plan.total(place) - plan.size(Part.PREFIX_CACHE, place))}" for place in plan.places
        )
        slow = plan.size(Part.EXPERTS, DISK) > 0
        return Offer(
            reference, download, ", ".join(sizes) + (" (slow: experts on disk)" if slow else ""), True, not slow
        )

    def offers(self, sources: Sequence[Source]) -> list[Offer]:
        with ThreadPool(4) as pool:
            return pool.map(self.offer, sources)


def best_offer(offers: Sequence[Offer]) -> Offer | None:
    """The last that runs well, or else the first that runs."""
    return next((o for o in reversed(offers) if o.runs_well), None) or next((o for o in offers if o.runs), None)


def catalogue_offers(packer: Packer, survey: Survey) -> list[Offer]:
    def look_up(entry: tuple[str, str | None]) -> list[Offer]:
        try:
            found = packer.find(*entry, reuse=False)
        except ChoiceNeededError as choice:
            return survey.offers(choice.sources)
        except StrataError as error:
            return [Offer(entry[0], "?", str(error).partition("\n")[0])]
        return [] if isinstance(found, Pack) else [survey.offer(found)]

    with ThreadPool(len(CATALOGUE)) as pool:
        return [offer for offers in pool.map(look_up, CATALOGUE) for offer in offers]
