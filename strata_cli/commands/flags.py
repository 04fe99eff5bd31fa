"""Gives a command the flags that base/options.py declares."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from strata_cli.base.options import EngineOptions, ServerOptions, option_fields
from strata_cli.commands.completion import model_names

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        show_default=False,
        autocompletion=model_names,
        help="A pack, a short name, another tool's model, a .gguf file, a folder, org/repo[:QUANT] or a Hub URL. "
        "Default: the last one used.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for a program to read.")]
PortOption = Annotated[int | None, typer.Option(metavar="N", help="Which server, if several are running.")]


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    text = field.metadata["help"]
    annotation: Any
    if field.type is bool:
        annotation = Annotated[bool | None, typer.Option("--" + field.name.replace("_", "-"), help=text)]
    else:
        # Taken as text: it is checked with the environment and config.toml, by the same rules.
        default = "" if field.default is None else f" Default: {field.default}."
        option = typer.Option(metavar=field.metadata["metavar"], help=text + default, show_default=False)
        annotation = Annotated[str | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter of type EngineOptions or ServerOptions with its flags, less any that it has itself."""
    signature = inspect.signature(command)
    groups = {
        name: p.annotation for name, p in signature.parameters.items() if p.annotation in (EngineOptions, ServerOptions)
    }
    flags = {
        name: [field for field in option_fields(kind) if field.name not in signature.parameters]
        for name, kind in groups.items()
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        from strata_cli.base.settings import resolve

        for name, kind in groups.items():
            values[name] = resolve(kind, {field.name: values.pop(field.name) for field in flags[name]})
        command(**values)

    own = [parameter for name, parameter in signature.parameters.items() if name not in groups]
    parameters = [*own, *(_flag(field) for fields in flags.values() for field in fields)]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
