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
    from rich.table import Table

    from strata_cli.base.errors import StrataError
    from strata_cli.base.text import format_size, printable
    from strata_cli.commands.terminal import TerminalReporter, plain_console
    from strata_cli.packs.store import Store

    store, reporter, table = Store(), TerminalReporter(), Table(box=None, pad_edge=False)
    for heading in ("Name", "Size", "Architecture", "Source"):
        table.add_column(heading, overflow="fold", no_wrap=heading != "Source")
    problems = []
    for name in store.names():
        try:
            if pack := store.get(name):
                cells = (name, format_size(pack.size), pack.manifest.architecture, pack.manifest.source)
                table.add_row(*map(printable, cells))
                pack.paths("model")
        except StrataError as error:
            problems.append(str(error))
    plain_console().print(table if table.rows else "There are no packs. `strata pack` suggests some.")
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
    from strata_cli.packs.store import Store
    from strata_cli.packs.verify import verify_pack

    store, reporter, failed = Store(), TerminalReporter(), False
    for each in [name] if name else store.names():
        try:
            print(f"{each}: {verify_pack(store.require(each), reporter)}")
        except StrataError as error:
            reporter.notice(f"{each}: {error}")
            failed = True
    raise typer.Exit(failed)


@app.command()
def remove(name: str) -> None:
    """Remove a pack, and the files that Strata downloaded or made for it. Your own files stay."""
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.packs.store import Store

    reporter = TerminalReporter()
    for path in Store().remove(name, reporter):
        reporter.notice(f"Left {path}, which the pack doesn't list as its own.")
    print(f"Removed {name}.")


@app.command()
def clean() -> None:
    """Delete unfinished downloads, and the prefix cache on disk. Packs and chats stay."""
    import shutil
    from contextlib import suppress

    from strata_cli.base.text import format_size
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.engine.kv.disk import cache_folder
    from strata_cli.packs.store import Store

    print(f"Deleted {Store().delete_downloads(TerminalReporter())} unfinished downloads.")
    freed = 0
    for path in cache_folder().rglob("*"):
        with suppress(FileNotFoundError):  # a running server evicts files too
            if path.is_file():
                size = path.stat().st_size
                path.unlink()
                freed += size
    shutil.rmtree(cache_folder(), ignore_errors=True)
    print(f"Deleted {format_size(freed)} of the prefix cache.")
