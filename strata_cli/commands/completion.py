"""Completion of commands, flags and models' names in a shell."""

import re
from enum import StrEnum
from typing import Annotated

import typer

# Typer's own --install-completion would edit the shell's start-up file, and lift PowerShell's execution policy.
from typer.completion import completion_init, get_completion_script  # type: ignore[attr-defined]

_PLAIN_WORD = re.compile(r"\w[\w./:@+-]*", re.ASCII)  # zsh evaluates what it is offered

completion_init()


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"
    POWERSHELL = "powershell"


def completion(shell: Annotated[Shell, typer.Argument(case_sensitive=False)]) -> None:
    """Print the script that makes a shell complete commands, flags and models."""
    print(get_completion_script(prog_name="strata", complete_var="_STRATA_COMPLETE", shell=shell))


def pack_names() -> list[str]:
    from strata_cli.packs.store import Store

    return Store().names()


def model_names() -> list[str]:
    from strata_cli.base.progress import Reporter
    from strata_cli.packs.catalogue import SHORT_NAMES
    from strata_cli.packs.other_tools.search import NAMING_TOOLS, found_models

    names = [*pack_names(), *SHORT_NAMES, *(model.names[0] for model in found_models(Reporter(), NAMING_TOOLS))]
    return list(filter(_PLAIN_WORD.fullmatch, dict.fromkeys(names)))
