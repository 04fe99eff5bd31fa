"""Downloads the model that `strata ARGS` is going to need. The set-up runs it while llama.cpp is still being built.

It only gets ahead: the command itself resumes the download, or meets the same error and reports it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from strata_cli.base.progress import Reporter, Update
from strata_cli.commands.main import app
from strata_cli.commands.pack import names_a_quantization
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import LARGE_DOWNLOAD_BYTES, Packer

_SHOWN_FROM_BYTES = 2**26


class _Percentages(Reporter):
    """Prints as a build does, which is what the set-up reads."""

    @contextmanager
    def task(self, description: str, total: float | None = None, *, in_bytes: bool = False) -> Iterator[Update]:
        shown = -1

        def update(done: float) -> None:
            nonlocal shown
            if (percent := int(100 * done / (total or 1))) > shown:
                shown = percent
                print(f"[{percent}%] {description}")

        is_shown = description.startswith("Downloading") and (total or 0) >= _SHOWN_FROM_BYTES
        yield update if is_shown else lambda done: None


def _not_built(*_: object) -> NoReturn:
    raise NotImplementedError("Quantizing needs llama.cpp.")


def prefetch(arguments: list[str]) -> None:
    program: Any = typer.main.get_command(app)
    name, *rest = arguments
    if name not in ("chat", "serve", "launch", "bench", "pack"):
        return
    given = program.commands[name].make_context(name, rest).params
    text, quant = given.get("model") or given.get("source"), given.get("quant")
    if name == "pack" and (text is None or given["dry_run"]):
        return
    packer, reporter = Packer(_not_built, Reporter()), _Percentages()
    found = packer.find(text, quant, update=name == "pack")
    agreed = name == "pack" and (quant or names_a_quantization(str(text)))
    if not isinstance(found, Pack) and (agreed or found.download_size() <= LARGE_DOWNLOAD_BYTES):
        with packer.store.writing(reporter):
            found.download(reporter)


if __name__ == "__main__":
    prefetch(sys.argv[1:])
