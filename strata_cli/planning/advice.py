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
from strata_cli.packs.header import Header
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from strata_cli.packs.reference import HubReference
from strata_cli.packs.roles import PackRole, role_of
from strata_cli.packs.shards import DRAFT_ARCHITECTURES, open_shards
from strata_cli.packs.sources import Source
from strata_cli.planning.encoder_spec import encoder_bytes, encoder_spec, usual_max_tokens
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import DISK, Part, make_plan
from strata_cli.planning.shape import ModelShape, holds_head, model_shape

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
class EncoderNeed:
    """What is told of an embedding or reranking model, in place of a plan and a speed."""

    role: PackRole
    memory_bytes: int

    def __str__(self) -> str:
        return f"It is for {self.role}, and needs about {format_size(self.memory_bytes)} of RAM beside a chat model."

    @property
    def in_brief(self) -> str:
        return f"for {self.role}, about RAM {format_size(self.memory_bytes)}"


def _head_of(source: Source) -> Header | None:
    try:
        header = source.head_header()
    except StrataError:  # the model may run without it, and packing says what is wrong
        return None
    return header if header and holds_head([header]) else None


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
        return model_shape(headers, _head_of(source), source.projector_size)

    def encoder_need(self, model: Pack | Source) -> EncoderNeed | None:
        """None for a chat model."""
        headers = open_shards(model.paths("model")[0]).headers if isinstance(model, Pack) else model.headers()
        if (role := role_of(headers)) == "chat":
            return None
        if isinstance(model, Pack):  # whose table may change it
            return EncoderNeed(role, encoder_spec(model, role, self.options, on_gpu=False).memory_bytes)
        return EncoderNeed(role, encoder_bytes(headers, usual_max_tokens(headers)))

    def _placement(self, source: Source) -> tuple[str, bool]:
        """In words, and whether experts would stay on disk. Raises StrataError if it wouldn't run."""
        if need := self.encoder_need(source):
            words = need.in_brief
            if need.memory_bytes > self.machine.ram:
                raise StrataError(f"{words}, but only {format_size(self.machine.ram)} is free")
            return words, False
        plan = make_plan(self.shape_of(source), self.machine, self.options)
        sizes = (
            f"{place} {format_size(plan.total(place) - plan.size(Part.PREFIX_CACHE, place))}" for place in plan.places
        )
        slow = plan.size(Part.EXPERTS, DISK) > 0
        return "about " + ", ".join(sizes) + (" (slow: experts on disk)" if slow else ""), slow

    def suggestion(self, source: Source) -> Suggestion:
        reference, download = f"{source.origin}:{source.quant}", format_size(source.download_size())
        try:
            placement, slow = self._placement(source)
        except StrataError as error:
            return Suggestion(reference, download, str(error).partition("\n")[0])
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


def catalogue_sizes(packer: Packer, survey: Survey) -> dict[str, Source | StrataError]:
    """By suggested short name, the size that it stands for here, or why that can't be told."""

    def size_of(repository: str) -> Source | StrataError:
        try:
            return survey.best_size(packer.sizes_on_hub(HubReference(repository)))
        except StrataError as error:
            return error

    with ThreadPool(len(SUGGESTED)) as pool:
        return dict(zip(SUGGESTED, pool.map(size_of, SUGGESTED.values()), strict=True))


def catalogue_suggestion(short_name: str, size: Source | StrataError, survey: Survey) -> Suggestion:
    if isinstance(size, StrataError):
        return Suggestion(SUGGESTED[short_name], "?", str(size).partition("\n")[0], short_name=short_name)
    return replace(survey.suggestion(size), short_name=short_name)


def catalogue_suggestions(packer: Packer, survey: Survey) -> list[Suggestion]:
    return [catalogue_suggestion(name, size, survey) for name, size in catalogue_sizes(packer, survey).items()]
