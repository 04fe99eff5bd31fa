from typing import Annotated

import typer

app = typer.Typer(help="List, describe, verify and remove packs.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_packs()


@app.command("list")
def list_packs() -> None:
    """List the packs, and any unfinished downloads."""
    from strata_cli.base.errors import StrataError
    from strata_cli.base.text import format_size, printable
    from strata_cli.commands.terminal import TerminalReporter, plain_console
    from strata_cli.packs.moves import successor_of
    from strata_cli.packs.store import Store

    store, reporter, console = Store(), TerminalReporter(), plain_console()
    headings, rows, problems = ("Name", "Size", "Architecture", "Source"), [], []
    for name in store.names():
        if successor := successor_of(name, store):
            problems.append(f"The file of {name} has moved, and {successor} answers to its name.")
            continue
        try:
            pack = store.require(name)
            manifest = pack.manifest
            kind = manifest.architecture if manifest.role == "chat" else f"{manifest.architecture} ({manifest.role})"
            rows.append([printable(cell) for cell in (name, format_size(pack.size), kind, manifest.source)])
            pack.paths("model")
        except StrataError as error:
            problems.append(str(error))
    # The first three columns are never cut or folded. The source goes on a line of its own if there is no room for it.
    widths = [max(len(row[column]) for row in (headings, *rows)) + 2 for column in range(3)]
    if not rows:
        print("There are no packs. `strata pack` suggests some.")
    for *cells, source in [headings, *rows] if rows else []:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        if console.is_terminal and len(start + source) > console.width:
            print(f"{start.rstrip()}\n  {source}")
        else:
            print(start + source)
    for problem in problems:
        reporter.notice(problem)
    if unfinished := store.unfinished_downloads():
        reporter.note(
            f"Unfinished downloads: {', '.join(unfinished)}. Packing resumes one; `strata models clean` deletes them."
        )


@app.command()
def show(
    name: Annotated[str | None, typer.Argument(help="Default: the last one used.", show_default=False)] = None,
) -> None:
    """Describe a pack, and how it would run on this machine."""
    from strata_cli.base.text import printable
    from strata_cli.commands.pack_facts import describe_pack, find_pack

    for topic, fact in describe_pack(find_pack(name)):
        print(printable(f"{topic + ':':<14}{fact}").replace("\n", "\n" + " " * 14), flush=True)


@app.command()
def verify(name: Annotated[str | None, typer.Argument(help="Default: every pack.", show_default=False)] = None) -> None:
    """Check that a pack's files are all there and undamaged."""
    from strata_cli.base.errors import StrataError
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.packs.names import former_names, require_answering_name
    from strata_cli.packs.store import Store
    from strata_cli.packs.verify import verify_pack

    store, reporter, failed = Store(), TerminalReporter(), False
    names = [require_answering_name(name, store)] if name else sorted(set(store.names()) - former_names(store))
    for each in names:
        try:
            print(f"{each}: {verify_pack(store.require(each), reporter)}")
        except StrataError as error:
            reporter.notice(f"{each}: {error}")
            failed = True
    raise typer.Exit(failed)


@app.command()
def remove(name: str) -> None:
    """Remove a pack, its cached conversations, and the files that Strata made for it. Your own files stay."""
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.engine.kv.deletion import forget_name, forget_pack
    from strata_cli.packs.names import require_name
    from strata_cli.packs.store import Store

    store, reporter = Store(), TerminalReporter()
    name = require_name(name, store)
    earlier_name = next((pack.manifest.earlier_name for pack in store.readable() if pack.name == name), "")
    for path in store.remove(name, reporter):
        reporter.notice(f"Left {path}, which Strata didn't make, or which has been changed since.")
    forget_pack(name)
    if earlier_name:  # its conversations were saved under that name
        forget_name(earlier_name)
    print(f"Removed {name}.")


@app.command()
def clean() -> None:
    """Delete unfinished downloads and conversions, and the prefix cache. Packs and chats stay."""
    from strata_cli.base.text import format_size, printable
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.engine.kv.deletion import clean_cache
    from strata_cli.packs.store import Store

    # First, since the rest waits for any download that is under way.
    print(f"Deleted {format_size(clean_cache())} of the prefix cache.", flush=True)
    deleted = Store().delete_unfinished(TerminalReporter())
    for folder, size in deleted.items():
        print(printable(f"Deleted {format_size(size)} of unfinished work in {folder}."))
    if not deleted:
        print("There are no unfinished downloads.")
