import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.commands.flags import ModelArgument, with_options
from strata_cli.sessions.tools import MOST_CALLS

if TYPE_CHECKING:
    from strata_cli.clients.address import NamedServer


def _named_server(address: str | None, api_key: str | None, engine: EngineOptions) -> "NamedServer | None":
    """The api_key of config.toml is this machine's own server's, so it is not sent to another."""
    if address is None:
        if api_key is not None:
            raise StrataError("--api-key is the key of the server that --server names.\nAdd --server, or leave it out.")
        return None
    from strata_cli.clients.address import named_server
    from strata_cli.clients.named_servers import refuse_engine_flags, with_packs
    from strata_cli.commands.terminal import TerminalReporter

    refuse_engine_flags(engine)
    key = os.environ.get("STRATA_API_KEY") if api_key is None else api_key
    return with_packs(named_server(address, key), TerminalReporter())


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
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="A Strata server to chat with. MODEL is then one of its packs.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="K", help="That server's key. Default: STRATA_API_KEY.")
    ] = None,
    mcp_config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="MCP servers to use, in place of those in your mcp.json.")
    ] = None,
    allow_tool: Annotated[
        list[str] | None,
        typer.Option(metavar="[SERVER/]TOOL", help="Run this tool without asking; * matches any text."),
    ] = None,
    max_tool_calls: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most calls for one message.")
    ] = MOST_CALLS,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Start no MCP server.")] = False,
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
    from strata_cli.sessions.tools.toolbox import ToolSettings

    flags = {"system": flagged_system_prompt(system, system_file), "temperature": temperature, "max_tokens": max_tokens}
    changes = {name: value for name, value in flags.items() if value is not None}
    Preferences().changed(**changes)  # refuses a bad value before anything is loaded
    pictures = [Attachment(path.name, read_picture(path)) for path in image or ()]
    tools = ToolSettings(mcp_config or (), allow_tool or (), max_tool_calls, off=no_tools)
    named = _named_server(server, api_key, engine)
    launch = Launch(model, engine, changes, pictures, resume, tools, named.packs if named else None)
    if prompt is None and has_terminal():
        from strata_cli.tui.app import ChatApp

        ChatApp(launch, named).run()
    else:
        from strata_cli.commands.one_answer import answer_once

        answer_once(launch, named, prompt)
