from typing import Annotated

import typer


def pack(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SOURCE]",
            show_default=False,
            help="A short name, a .gguf file, a folder, org/repo[:QUANT] or a Hub URL. With none, suggests models.",
        ),
    ] = None,
    quant: Annotated[str | None, typer.Option(metavar="Q", help="The quantization to fetch or to convert to.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="What to call the pack.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")] = False,
) -> None:
    """Get a model ready to run: download it, convert it, or take note of a file."""
    from strata_cli.base.options import EngineOptions
    from strata_cli.base.settings import resolve
    from strata_cli.commands import pack_report
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.llama.parent.isolated import quantize
    from strata_cli.llama.parent.sizing import best_size
    from strata_cli.packs.manifest import Pack
    from strata_cli.packs.packer import ChoiceNeededError, Packer
    from strata_cli.packs.store import check_name

    reporter = TerminalReporter()
    name = None if name is None else check_name(name)
    packer = Packer(quantize, reporter, lambda sizes: best_size(resolve(EngineOptions, {}), sizes))
    if source is None:
        return pack_report.recommend(packer, reporter)
    try:
        found = packer.find(source, quant, reuse=name is None, update=True)
    except ChoiceNeededError as choice:
        return pack_report.list_choices(choice.sources, reporter)
    if dry_run:
        return pack_report.preview(found, reporter)
    # Naming a quantization is asking for its download, whatever its size.
    agreed = bool(quant) or names_a_quantization(source)
    made = found if isinstance(found, Pack) else packer.build(found, name, agreed=agreed)
    print(made.name)
    if made.manifest.role == "chat":
        reporter.note(f"Packed in {made.folder}. Run it with `strata chat {made.name}`.")
    else:
        reporter.notice(f"Packed in {made.folder}. It is for {made.manifest.role}, and can't chat.")
    return None


def names_a_quantization(source: str) -> bool:
    return ":" in source.removesuffix(":latest").rpartition("/")[2] or source.lower().partition("?")[0].endswith(
        ".gguf"
    )
