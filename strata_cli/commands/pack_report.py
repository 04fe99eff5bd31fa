"""What `strata pack` shows before it does anything."""

from collections.abc import Sequence

from rich.table import Table

from strata_cli.base.options import EngineOptions
from strata_cli.base.settings import resolve
from strata_cli.base.text import format_size, printable
from strata_cli.commands.terminal import TerminalReporter, plain_console
from strata_cli.llama.parent.isolated import find_machine, measured_plan
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from strata_cli.packs.sources import Source
from strata_cli.planning.advice import Suggestion, Survey, best_suggestion, catalogue_suggestions
from strata_cli.planning.plan import describe_plan, make_plan
from strata_cli.planning.spec import model_spec


def _survey(reporter: TerminalReporter) -> Survey:
    options = resolve(EngineOptions, {})
    survey = Survey(find_machine(options.rpc), options)
    reporter.note(survey.description)
    return survey


def _show(suggestions: Sequence[Suggestion]) -> None:
    table = Table(box=None, pad_edge=False)
    named = ["Name"] if any(suggestion.short_name for suggestion in suggestions) else []
    for heading in (*named, "Model", "Download", "Where it would live (an estimate)"):
        table.add_column(heading, overflow="fold")
    for suggestion in suggestions:
        name = [suggestion.short_name] if named else []
        table.add_row(*name, printable(suggestion.reference), suggestion.download, printable(suggestion.placement))
    console = plain_console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    if best := best_suggestion(suggestions):
        print(printable(f"\nRecommended: strata pack {best.reference}"))


def recommend(packer: Packer, reporter: TerminalReporter) -> None:
    survey = _survey(reporter)
    with reporter.task("Asking the Hub"):
        suggestions = catalogue_suggestions(packer, survey)
    _show(suggestions)


def list_choices(sources: Sequence[Source], reporter: TerminalReporter) -> None:
    survey = _survey(reporter)
    with reporter.task("Reading headers"):
        suggestions = survey.suggestions(sources)
    _show(suggestions)


def preview(found: Pack | Source, reporter: TerminalReporter) -> None:
    survey = _survey(reporter)
    if isinstance(found, Pack):
        print(printable(f"Already packed, as {found.name}."))
        plan = measured_plan(model_spec(found, survey.options))
    else:
        download = f"a download of {format_size(size)}" if (size := found.download_size()) else "nothing to download"
        print(printable(f"Would pack {found.title}: {format_size(found.size)}, with {download}."))
        plan = make_plan(survey.shape_of(found), survey.machine, survey.options)
    print("\n".join(describe_plan(plan)))
