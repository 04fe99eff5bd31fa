"""Answers a command or a flag from Ollama, llama.cpp or the original Strata with our equivalent."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperGroup

from strata_cli.base.equivalents import advice_for, our_name

_COMMANDS = {
    "run": "chat MODEL",
    "pull": "pack MODEL",
    "get": "pack MODEL",
    "import": "pack FILE",
    "list": "models",
    "ls": "models",
    "ps": "status",
    "show": "models show NAME",
    "rm": "models remove NAME",
    "mv": "models rename NAME NEW",
}


def _explain_flag(words: Sequence[str], own_flags: Collection[str]) -> str | None:
    """Of the first flag that is another tool's. The words are searched, since a parser reads -ngl as -n -g -l."""
    for word in takewhile(lambda word: word != "--", words):
        flag = word.partition("=")[0]
        if not flag.startswith("-") or flag in own_flags:
            continue
        name = flag.lstrip("-").replace("-", "_")
        if ours := our_name(name):
            return f"Strata has no {flag}.\nIts equivalent is --{ours.replace('_', '-')}."
        if advice := advice_for(name):
            return f"Strata has no {flag}.\n{advice}"
    return None


def _reword(error: Any, words: Sequence[str]) -> None:
    """Typer exports no class for an unknown flag's error. It is the one that offers `possibilities`."""
    if hasattr(error, "possibilities"):
        own_flags = [flag for parameter in error.ctx.command.params for flag in parameter.opts]
        if message := _explain_flag(words, own_flags):
            error.message, error.possibilities = message, None


class HelpfulGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[__name__] = list(args)
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            _reword(error, ctx.meta[__name__])
            raise

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            _reword(error, ctx.meta[__name__])
            raise

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"Strata has no command {args[0]}.\nIts equivalent is `strata {_COMMANDS[args[0]]}`.")
        return super().resolve_command(ctx, args)
