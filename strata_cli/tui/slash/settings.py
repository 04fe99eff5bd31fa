"""The commands that change the model and its settings."""

import json
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.chat.conversation import EFFORTS
from strata_cli.sessions.system_prompt import named_file, read_system_prompt
from strata_cli.tui.slash.registry import command

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp

_SAMPLING = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repeat_penalty": float,
    "seed": int,
    "max_tokens": int,
}


@command("model", "[MODEL]", lambda app, _: app.launch.pack_names(), needs_idle=True)
async def _model(app: "ChatApp", argument: str) -> None:
    """Switch to another model."""
    app.load_model(argument or None, choose=not argument)


@command("tools", "[on|off]", lambda *_: ("on", "off"), needs_idle=True)
async def _tools(app: "ChatApp", argument: str) -> str | None:
    """List the tools, or start or stop their MCP servers."""
    if not argument:
        return app.toolbox.describe()
    if argument.lower() not in ("on", "off"):
        raise StrataError("Use /tools to list the tools, /tools on to start their servers afresh, or /tools off.")
    await app.change_tools(app.toolbox.restart if argument.lower() == "on" else app.toolbox.stop)
    return None


@command("system", "[TEXT|FILE|off]")
async def _system(app: "ChatApp", argument: str) -> str:
    """Show or set the system prompt."""
    if argument.lower() == "off":
        app.prefer(system="")
    elif file := named_file(argument):
        app.prefer(system=read_system_prompt(file))
        return f"System prompt, from {file}: {app.chat.preferences.system}"
    elif argument:
        app.prefer(system=argument)
    return f"System prompt: {app.chat.preferences.system or '(none)'}"


@command("think", "[LEVEL]", lambda *_: ("default", *EFFORTS))
async def _think(app: "ChatApp", argument: str) -> str:
    """Show or set how hard the model thinks."""
    if level := argument.lower():
        app.prefer(effort={"default": None, "off": "none"}.get(level, level))
    return f"Thinking: {app.chat.preferences.effort or 'default'}"


@command("set", "[NAME VALUE]", lambda *_: (f"{name} " for name in _SAMPLING))
async def _set(app: "ChatApp", argument: str) -> str:
    """Show or set sampling; 'default' resets one."""
    if argument:
        name, _, value = argument.lower().replace("=", " ").partition(" ")
        name, value = name.replace("-", "_"), value.strip()
        try:
            app.prefer(**{name: None if value == "default" and name in _SAMPLING else _SAMPLING[name](value)})
        except (KeyError, ValueError):
            raise StrataError(f"Use /set NAME NUMBER, where NAME is one of: {', '.join(_SAMPLING)}.") from None
    values = {name: getattr(app.chat.preferences, name) for name in _SAMPLING}
    return ", ".join(f"{name} {'default' if value is None else value}" for name, value in values.items())


@command("stop", "[TEXT|off]")
async def _stop(app: "ChatApp", argument: str) -> str:
    """Add a stop string; \\n is a line break."""
    if argument:
        stop = argument.replace("\\n", "\n").replace("\\t", "\t")
        app.prefer(stops=() if argument.lower() == "off" else (*app.chat.preferences.stops, stop))
    return f"Stop strings: {json.dumps(app.chat.preferences.stops, ensure_ascii=False)}"


@command("theme", "[dark|light]", lambda *_: ("dark", "light"))
async def _theme(app: "ChatApp", argument: str) -> None:
    """Switch between the dark and the light theme."""
    dark = argument.lower() == "dark" if argument else not app.current_theme.dark
    app.theme = "textual-dark" if dark else "textual-light"
