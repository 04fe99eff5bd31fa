import sys
from typing import Annotated

import typer

from strata_cli.commands.completion import pack_names
from strata_cli.commands.flags import JsonOption

app = typer.Typer(help="List, describe, verify, rename and remove packs.", rich_markup_mode=None)

_PackName = Annotated[str, typer.Argument(autocompletion=pack_names)]


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_packs(as_json)
    elif as_json:
        context.fail("--json is for the list of packs: `strata models --json`.")


@app.command("list")
def list_packs(as_json: JsonOption = False) -> None:
    """List the packs, and any unfinished downloads."""
    from strata_cli.commands.pack_list import print_packs

    print_packs(as_json=as_json)


@app.command()
def show(
    name: Annotated[
        str | None, typer.Argument(help="Default: the last one used.", show_default=False, autocompletion=pack_names)
    ] = None,
) -> None:
    """Describe a pack, and how it would run on this machine."""
    from strata_cli.base.text import printable
    from strata_cli.commands.pack_facts import describe_pack, find_pack

    for topic, fact in describe_pack(find_pack(name)):
        print(printable(f"{topic + ':':<14}{fact}").replace("\n", "\n" + " " * 14), flush=True)


@app.command()
def verify(
    name: Annotated[
        str | None, typer.Argument(help="Default: every pack.", show_default=False, autocompletion=pack_names)
    ] = None,
) -> None:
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


def _refuse_if_served(name: str) -> None:
    from strata_cli.base.errors import StrataError
    from strata_cli.clients.registry import running_servers

    for server in running_servers(starting=True):
        if server.model == name:
            raise StrataError(f"The server at {server.url} is running {name}.\nRun `strata stop` first.")


@app.command()
def rename(name: _PackName, new_name: str) -> None:
    """Give a pack another name. Its source, and another tool's name for it, still mean it."""
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.packs.idle_settings import idle_tables
    from strata_cli.packs.names import require_name
    from strata_cli.packs.store import Store

    store, reporter = Store(), TerminalReporter()
    name = require_name(name, store)
    _refuse_if_served(name)
    print(f"Renamed {name} to {store.rename(name, new_name, reporter).name}.")
    for notice in idle_tables(store):
        reporter.notice(notice)


@app.command()
def remove(name: _PackName) -> None:
    """Remove a pack, its cached conversations, and the files that Strata made for it. Your own files stay."""
    from strata_cli.commands.terminal import TerminalReporter
    from strata_cli.engine.kv.deletion import forget_name, forget_pack
    from strata_cli.packs.names import require_name
    from strata_cli.packs.store import Store

    store, reporter = Store(), TerminalReporter()
    name = require_name(name, store)
    if sys.platform == "win32":  # which can't delete the weights while they are mapped
        _refuse_if_served(name)
    manifest = next((pack.manifest for pack in store.readable() if pack.name == name), None)
    for path in store.remove(name, reporter):
        reporter.notice(f"Left {path}, which Strata didn't make, or which has been changed since.")
    forget_pack(name)
    for earlier_name in filter(None, (manifest.earlier_name, *manifest.renamed_from) if manifest else ()):
        forget_name(earlier_name)  # some of its conversations were saved under that name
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
