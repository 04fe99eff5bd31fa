"""The slash commands. Importing a module of them registers them, in the order that /help lists."""

from strata_cli.tui.slash import settings, replies, files, chats  # noqa: F401  # isort: skip
from strata_cli.tui.slash.registry import completions, find_command, hints, is_command

__all__ = ["completions", "find_command", "hints", "is_command"]
