"""What `strata models` lists."""

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.text import format_size
from strata_cli.commands.listing import print_columns, print_json
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.packs.manifest import Pack
from strata_cli.packs.moves import successor_of
from strata_cli.packs.store import Store


def _row(pack: Pack) -> list[str]:
    manifest = pack.manifest
    kind = manifest.architecture if manifest.role == "chat" else f"{manifest.architecture} ({manifest.role})"
    return [pack.name, format_size(pack.size), kind, manifest.source]


def _record(pack: Pack) -> Json:
    manifest = pack.manifest
    return {
        "name": pack.name,
        "bytes": pack.size,
        **manifest.model_dump(include={"source", "revision", "quant", "architecture", "role", "tool_names"}),
        "files": [{"role": file.role, "path": str(pack.folder / file.path)} for file in manifest.files],
    }


def print_packs(*, as_json: bool) -> None:
    store, reporter = Store(), TerminalReporter()
    packs, problems = [], {}
    for name in store.names():
        if successor := successor_of(name, store):
            problems[name] = f"The file of {name} has moved, and {successor} answers to its name."
            continue
        try:
            packs.append(store.require(name))
            packs[-1].paths("model")
        except StrataError as error:
            problems[name] = str(error)
    unfinished = store.unfinished_downloads()
    if as_json:
        print_json(packs=list(map(_record, packs)), problems=problems, unfinished_downloads=unfinished)
        return
    if packs:
        print_columns(["Name", "Size", "Architecture", "Source"], list(map(_row, packs)))
    else:
        print("There are no packs. `strata pack` lists other tools' models, and suggests some.")
    for problem in problems.values():
        reporter.notice(problem)
    if unfinished:
        reporter.note(
            f"Unfinished downloads: {', '.join(unfinished)}. Packing resumes one; `strata models clean` deletes them."
        )
