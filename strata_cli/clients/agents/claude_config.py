"""Where Claude Code keeps the user's settings, and an organisation's."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from strata_cli.base.json_values import Json
from strata_cli.clients.agents.user_settings import managed_preferences, parse_json, project_folders, read_json

_MANAGED_FOLDER = Path(
    {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:/Program Files/ClaudeCode"}.get(
        sys.platform, "/etc/claude-code"
    )
)


def _home() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def own_settings() -> dict[str, Json]:
    """The user's and the project's, by path. `--settings` outranks them, and they outrank the variables."""
    paths = [_home() / "settings.json"]
    for folder in project_folders():
        if folder != Path.home() or folder == Path.cwd():  # ~/.claude is no project's, though it is above most
            paths += [folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
    return {str(path): read_json(path) for path in paths}


def _registry_settings() -> dict[str, Json]:
    found: dict[str, Json] = {}
    if sys.platform == "win32":
        import winreg

        for name, root in {"HKLM": winreg.HKEY_LOCAL_MACHINE, "HKCU": winreg.HKEY_CURRENT_USER}.items():
            with suppress(FileNotFoundError), winreg.OpenKey(root, r"SOFTWARE\Policies\ClaudeCode") as key:
                source = rf"{name}\SOFTWARE\Policies\ClaudeCode"
                found[source] = parse_json(str(winreg.QueryValueEx(key, "Settings")[0]), source)
    return found


def managed_settings() -> dict[str, Json]:
    """By source. They outrank everything. remote-settings.json is the copy of those that Anthropic delivers."""
    paths = [_home() / "remote-settings.json"]
    for folder in filter(None, (str(_MANAGED_FOLDER), os.environ.get("CLAUDE_CODE_MANAGED_SETTINGS_PATH"))):
        paths += [Path(folder, "managed-settings.json"), *sorted(Path(folder).glob("managed-settings.d/*.json"))]
    files = {str(path): read_json(path) for path in paths}
    return files | managed_preferences("com.anthropic.claudecode") | _registry_settings()
