from pathlib import Path
from typing import Annotated

import typer

from strata_cli.base.options import EngineOptions
from strata_cli.commands.flags import ModelArgument, with_options


@with_options
def chat(
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this, and any piped text, then exit.")
    ] = None,
    resume: Annotated[bool, typer.Option("--continue", "-c", help="Go on with the last chat.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    system_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A file with the system prompt.")] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A picture for the first message.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="0 always picks the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest reply.")] = None,
    *,
    engine: EngineOptions,
) -> None:
    """Chat with a model, or answer one prompt."""
    from strata_cli.base.pictures import read_picture
    from strata_cli.commands.terminal import has_terminal
    from strata_cli.sessions.attachments import Attachment
    from strata_cli.sessions.launch import Launch
    from strata_cli.sessions.preferences import Preferences
    from strata_cli.sessions.system_prompt import flagged_system_prompt

    flags = {"system": flagged_system_prompt(system, system_file), "temperature": temperature, "max_tokens": max_tokens}
    changes = {name: value for name, value in flags.items() if value is not None}
    Preferences().changed(**changes)  # refuses a bad value before anything is loaded
    pictures = [Attachment(path.name, read_picture(path)) for path in image or ()]
    launch = Launch(model, engine, changes, pictures, resume=resume)
    if prompt is None and has_terminal():
        from strata_cli.tui.app import ChatApp

        ChatApp(launch).run()
    else:
        from strata_cli.commands.one_answer import answer_once

        answer_once(launch, prompt)
