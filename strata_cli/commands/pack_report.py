"""What `strata pack` shows before it does anything."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.options import EngineOptions
from strata_cli.base.settings import resolve
from strata_cli.base.text import format_size, printable
from strata_cli.commands.listing import print_columns, print_json
from strata_cli.commands.on_disk import OnDisk, models_on_disk
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.llama.parent.isolated import find_machine, measured_plan
from strata_cli.llama.parent.outlook import Outlook, Prospect
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from strata_cli.packs.sources import Source
from strata_cli.planning.advice import (
    EncoderNeed,
    Suggestion,
    Survey,
    best_suggestion,
    catalogue_sizes,
    catalogue_suggestion,
)
from strata_cli.planning.plan import Plan, describe_plan, make_plan
from strata_cli.planning.spec import model_spec

_SPEED_HEADING = "Tokens/s"


@dataclass(frozen=True)
class _Offer:
    """A size that could be downloaded."""

    suggestion: Suggestion
    download: int | None = None
    prospect: Prospect | None = None


@dataclass(frozen=True)
class _Held:
    """A model that another tool holds."""

    entry: OnDisk
    prospect: Prospect | None = None
    encoder: EncoderNeed | None = None
    problem: str = ""


def _prospect_json(prospect: Prospect | None) -> Json:
    return {
        "estimated_tokens_per_second": prospect and [prospect.speed.low, prospect.speed.high],
        "expert_bytes_on_disk": prospect and prospect.experts_on_disk,
    }


def _speed_cell(prospect: Prospect | None) -> str:
    return str(prospect.speed) if prospect else ""


def _held_json(held: _Held) -> Json:
    entry, model = held.entry, held.entry.model
    return {
        "name": entry.name,
        "tool": model.tool,
        "tool_names": model.names,
        "path": str(model.path),
        "bytes": entry.source and entry.source.size,
        **_prospect_json(held.prospect),
        "encoder": held.encoder and asdict(held.encoder),
        "pack": entry.pack,
        "problem": held.problem or None,
    }


def _held_row(held: _Held) -> list[str]:
    entry, prospect = held.entry, held.prospect
    notes = [
        f"packed as {entry.pack}" if entry.pack else "",
        "to be converted" if entry.model.is_checkpoint and not entry.pack else "",
        "slow: experts on disk" if prospect and prospect.experts_on_disk else "",
        held.encoder.in_brief if held.encoder else "",
        held.problem,
    ]
    size = format_size(entry.source.size) if entry.source else ""
    return [entry.name, size, _speed_cell(prospect), "; ".join(filter(None, [entry.model.tool.label, *notes]))]


def _offer_json(offer: _Offer, best: Suggestion | None) -> Json:
    suggestion = offer.suggestion
    return {
        "name": suggestion.reference,
        "short_name": suggestion.short_name or None,
        "download_bytes": offer.download,
        **_prospect_json(offer.prospect),
        "runs": suggestion.runs,
        "recommended": suggestion is best,
        "placement": suggestion.placement,
    }


def _offer_row(offer: _Offer) -> list[str]:
    suggestion = offer.suggestion
    if suggestion.short_name:
        name, where = suggestion.short_name, f"{suggestion.reference}: {suggestion.placement}"
    else:
        name, where = suggestion.reference, suggestion.placement
    return [name, suggestion.download, _speed_cell(offer.prospect), where]


class PackReport:
    def __init__(self, reporter: TerminalReporter, *, as_json: bool) -> None:
        options = resolve(EngineOptions, {})
        self._reporter, self._as_json = reporter, as_json
        self._survey = Survey(find_machine(options.rpc), options)
        self._outlook = Outlook(self._survey.machine, options)
        reporter.note(self._survey.description)

    def _offer(self, source: Source, suggestion: Suggestion) -> _Offer:
        try:
            prospect = None if self._survey.encoder_need(source) else self._outlook.of_source(source)
        except StrataError as error:
            prospect = None
            if suggestion.runs:  # or else the suggestion says why not
                self._reporter.notice(str(error))
        return _Offer(suggestion, source.download_size(), prospect)

    def _held(self, entry: OnDisk) -> _Held:
        if not entry.source:
            return _Held(entry, problem=entry.problem)
        try:
            if need := self._survey.encoder_need(entry.source):
                return _Held(entry, encoder=need)
            return _Held(entry, self._outlook.of_source(entry.source))
        except StrataError as error:
            return _Held(entry, problem=str(error).partition("\n")[0])

    def _show(self, offers: Sequence[_Offer], held: Sequence[_Held] = ()) -> None:
        best = best_suggestion([offer.suggestion for offer in offers])
        if self._as_json:
            print_json(on_disk=list(map(_held_json, held)), downloads=[_offer_json(offer, best) for offer in offers])
        else:
            if held:
                print_columns(["On this disk", "Size", _SPEED_HEADING, "Kept by"], list(map(_held_row, held)))
                print("\n`strata pack NAME` uses one where it lies.\n")
            print_columns(["Model", "Download", _SPEED_HEADING, "Where it would live"], list(map(_offer_row, offers)))
            if best:
                print(printable(f"\nRecommended: strata pack {best.reference}"), flush=True)
        if any(offer.prospect for offer in offers) or any(each.prospect for each in held):
            self._reporter.note(f"{_SPEED_HEADING} is an estimate. {self._outlook.basis}")

    def recommend(self, packer: Packer) -> None:
        with self._reporter.task("Looking for other tools' models"):
            held = [self._held(entry) for entry in models_on_disk(packer.store, self._reporter)]
        with self._reporter.task("Asking the Hub"):
            sizes = catalogue_sizes(packer, self._survey)
        offers = []
        for name, size in sizes.items():
            suggestion = catalogue_suggestion(name, size, self._survey)
            offers.append(self._offer(size, suggestion) if isinstance(size, Source) else _Offer(suggestion))
        self._show(offers, held)

    def list_choices(self, sources: Sequence[Source]) -> None:
        with self._reporter.task("Reading headers"):
            suggestions = self._survey.suggestions(sources)
        self._show(list(map(self._offer, sources, suggestions)))

    def _plan_and_prospect(self, found: Pack | Source) -> tuple[Plan, Prospect | None]:
        survey = self._survey
        weights: Path | None
        if isinstance(found, Pack):
            spec = model_spec(found, survey.options)
            shape, plan, weights = spec.shape, measured_plan(spec), found.paths("model")[0]
        else:
            shape = survey.shape_of(found)
            plan, weights = make_plan(shape, survey.machine, survey.options), found.weights
        try:
            return plan, self._outlook.of_plan(shape, plan, weights)
        except StrataError as error:
            self._reporter.notice(str(error))
            return plan, None

    def preview(self, found: Pack | Source) -> None:
        if isinstance(found, Pack):
            name, download, opening = found.name, 0, f"Already packed, as {found.name}."
        else:
            name, download = None, found.download_size()
            cost = f"a download of {format_size(download)}" if download else "nothing to download"
            opening = f"Would pack {found.title}: {format_size(found.size)}, with {cost}."
        if encoder := self._survey.encoder_need(found):
            lines, prospect = [str(encoder)], None
        else:
            plan, prospect = self._plan_and_prospect(found)
            lines = [*describe_plan(plan), *([str(prospect), self._outlook.basis] if prospect else [])]
        if self._as_json:
            estimates = {**_prospect_json(prospect), "encoder": encoder and asdict(encoder)}
            print_json(pack=name, bytes=found.size, download_bytes=download, **estimates)
        else:
            print(printable("\n".join([opening, *lines])))
