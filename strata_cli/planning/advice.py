"""Which models would suit this machine, judged before anything is downloaded."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool

from strata_cli.base.errors import StrataError
from strata_cli.base.files import free_space
from strata_cli.base.folders import data_folder
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import format_size
from strata_cli.packs.catalogue import SUGGESTED
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import ChoiceNeededError, Packer
from strata_cli.packs.shards import DRAFT_ARCHITECTURES
from strata_cli.packs.sources import Source
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import DISK, Part, make_plan
from strata_cli.planning.shape import ModelShape, model_shape

_UNQUANTIZED = re.compile(r"B?FP?(16|32)$", re.IGNORECASE)  # twice the bytes of Q8_0, for answers that are no better


@dataclass(frozen=True)
class Suggestion:
    reference: str  # what to pass to `strata pack`
    download: str
    placement: str  # an estimate, from the headers
    runs: bool = False
    runs_well: bool = False  # with no experts on disk
    short_name: str = ""


@dataclass(frozen=True)
class Survey:
    """Estimates from a model's headers how it would run on this machine."""

    machine: Machine
    options: EngineOptions

    @property
    def description(self) -> str:
        gpus = ", ".join(f"{gpu.description} ({format_size(gpu.free)} free)" for gpu in self.machine.gpus)
        ram = format_size(self.machine.ram)
        return f"This machine: {ram} of RAM free, {self.machine.cores} cores, {gpus or 'no GPU'}."

    def shape_of(self, source: Source) -> ModelShape:
        headers = source.headers()
        if headers[0].architecture in DRAFT_ARCHITECTURES:
            raise StrataError("This is a draft head, not a model.\nPack the model that it was made for.")
        return model_shape(headers, None, source.companion_size)

    def suggestion(self, source: Source) -> Suggestion:
        reference, download = f"{source.origin}:{source.quant}", format_size(source.download_size())
        try:
            plan = make_plan(self.shape_of(source), self.machine, self.options)
        except StrataError as error:
            return Suggestion(reference, download, str(error).partition("\n")[0])
        sizes = (
            f"{place} {format_size(plan.total(place) - plan.size(Part.PREFIX_CACHE, place))}" for place in plan.places
        )
        slow = plan.size(Part.EXPERTS, DISK) > 0
        placement = "about " + ", ".join(sizes) + (" (slow: experts on disk)" if slow else "")
        if source.download_size() > (free := free_space(data_folder())):
            return Suggestion(reference, download, f"{placement}, but the disk has only {format_size(free)} free")
        return Suggestion(reference, download, placement, True, not slow)

    def best_size(self, sizes: Sequence[Source]) -> Source:
        """Of sizes in rising order, the largest that runs well, or else the smallest."""
        # Free memory varies, and must not make a resumed download start over with another size.
        begun = [size for size in sizes if size.is_begun]
        choices = begun or [size for size in sizes if not _UNQUANTIZED.search(size.quant or "")] or sizes
        # A binary search, since each look reads megabytes of header and a repository may have thirty sizes.
        return choices[bisect_left(choices, True, 1, key=self._is_too_large) - 1]

    def _is_too_large(self, size: Source) -> bool:
        size.headers()  # a failure to read them is an error, and no reason to settle for less
        return not self.suggestion(size).runs_well

    def suggestions(self, sources: Sequence[Source]) -> list[Suggestion]:
        with ThreadPool(4) as pool:
            return pool.map(self.suggestion, sources)


def best_suggestion(suggestions: Sequence[Suggestion]) -> Suggestion | None:
    """The last that runs well, preferably quantized, or else the first that runs."""
    good = [suggestion for suggestion in reversed(suggestions) if suggestion.runs_well]
    good.sort(key=lambda suggestion: bool(_UNQUANTIZED.search(suggestion.reference)))
    return next(iter(good), None) or next((suggestion for suggestion in suggestions if suggestion.runs), None)


def catalogue_suggestions(packer: Packer, survey: Survey) -> list[Suggestion]:
    """The size that each suggested short name stands for here."""

    def find(name: str) -> Pack | Source:
        try:
            return packer.find(SUGGESTED[name], reuse=False)
        except ChoiceNeededError as choice:
            return survey.best_size(choice.sources)

    def look_up(name: str) -> list[Suggestion]:
        try:
            found = find(name)
        except StrataError as error:
            return [Suggestion(SUGGESTED[name], "?", str(error).partition("\n")[0], short_name=name)]
        return [] if isinstance(found, Pack) else [replace(survey.suggestion(found), short_name=name)]

    with ThreadPool(len(SUGGESTED)) as pool:
        return [suggestion for suggestions in pool.map(look_up, SUGGESTED) for suggestion in suggestions]
