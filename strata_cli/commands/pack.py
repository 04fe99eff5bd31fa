from typing import Annotated

import typer

from strata_cli.commands.completion import model_names
from strata_cli.commands.flags import JsonOption


def pack(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SOURCE]",
            show_default=False,
            autocompletion=model_names,
            help="A short name, another tool's model, a .gguf file, a folder, org/repo[:QUANT] or a Hub URL. "
            "With none, lists the models on this disk, and suggests others.",
        ),
    ] = None,
    quant: Annotated[str | None, typer.Option(metavar="Q", help="The quantization to fetch or to convert to.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="What to call the pack.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Get a model ready to run: download it, convert it, or take note of a file."""
    from strata_cli.base.options import EngineOptions
    from strata_cli.base.settings import resolve
    from strata_cli.commands.listing import print_json
    from strata_cli.commands.pack_report import PackReport
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.llama.parent.isolated import quantize
    from strata_cli.llama.parent.outlook import describe_outlook
    from strata_cli.llama.parent.sizing import best_size
    from strata_cli.packs.manifest import Pack
    from strata_cli.packs.names import names_held_by_others
    from strata_cli.packs.packer import ChoiceNeededError, Packer
    from strata_cli.packs.store import check_name

    reporter = TerminalReporter()
    name = None if name is None else check_name(name)
    packer = Packer(
        quantize,
        reporter,
        lambda sizes: best_size(resolve(EngineOptions, {}), sizes),
        lambda size: describe_outlook(resolve(EngineOptions, {}), size),
    )
    if source is None:
        return PackReport(reporter, as_json=as_json).recommend(packer)
    try:
        found = packer.find(source, quant, reuse=name is None, update=True)
    except ChoiceNeededError as choice:
        return PackReport(reporter, as_json=as_json).list_choices(choice.sources)
    if dry_run:
        return PackReport(reporter, as_json=as_json).preview(found)
    # Naming a quantization is asking for its download, whatever its size.
    agreed = bool(quant) or names_a_quantization(source)
    made = found if isinstance(found, Pack) else packer.build(found, name, agreed=agreed)
    if as_json:
        print_json(pack=made.name, bytes=made.size)
    else:
        print(made.name)
    for tool_name, holder in names_held_by_others(made, packer.store).items():
        reporter.notice(f"A request for {tool_name} gets another pack, until you run `strata models rename {holder}`.")
    if made.manifest.role == "chat":
        reporter.note(f"Packed in {made.folder}. Run it with `strata chat {made.name}`.")
    else:
        reporter.notice(f"Packed in {made.folder}. It is for {made.manifest.role}: name it in requests to a server.")
    return None


def names_a_quantization(source: str) -> bool:
    return ":" in source.removesuffix(":latest").rpartition("/")[2] or source.lower().partition("?")[0].endswith(
        ".gguf"
    )
