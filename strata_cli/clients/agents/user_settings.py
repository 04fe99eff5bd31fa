"""Reads an agent's own settings. What can't be read is refused, since it may hold an address or a protection."""

import json
import os
import plistlib
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.json_values import MAX_NESTING, Json, as_strict_json, nesting

_MAX_BYTES = 10 * 10**6


def _unreadable(source: object, reason: object) -> StrataError:
    return StrataError(f"Can't read the settings in {source}: {reason}.\nCorrect them, and run this again.")


def parse_json(text: str, source: object) -> Json:
    """Takes comments and trailing commas, as the agents do."""
    plain = as_strict_json(text)
    too_deep = _unreadable(source, f"they nest deeper than {MAX_NESTING} levels")
    try:
        settings = json.loads(plain) if plain.strip() else {}
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise _unreadable(source, error) from None
    if not isinstance(settings, dict):
        raise _unreadable(source, "they should be a JSON object")
    if nesting(settings) > MAX_NESTING:
        raise too_deep
    return settings


def read_settings_text(path: Path, *, required: bool = False) -> str:
    return read_text(path, _MAX_BYTES) if required or os.path.exists(path) else ""


def read_json(path: Path, *, required: bool = False) -> Json:
    return parse_json(read_settings_text(path, required=required), path)


def parse_toml(text: str, source: object) -> Json:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise _unreadable(source, error) from None


def read_toml(path: Path) -> Json:
    return parse_toml(read_settings_text(path), path)


def managed_preferences(domain: str) -> dict[str, Json]:
    """What an organisation has set on a Mac, for the machine and for each user, by the path of each file."""
    if sys.platform != "darwin":
        return {}
    found = {}
    for path in Path("/Library/Managed Preferences").glob(f"**/{domain}.plist"):
        try:
            found[str(path)] = plistlib.loads(path.read_bytes())
        except (OSError, ValueError, ExpatError) as error:
            raise _unreadable(path, error) from None
    return found


def project_folders() -> list[Path]:
    """The current folder and those above it, outermost first."""
    return [*reversed(Path.cwd().parents), Path.cwd()]


def table(settings: Json, *keys: str) -> Json:
    """The table at these keys. Empty if there is none, or something else is there."""
    for key in keys:
        value = settings.get(key)
        settings = value if isinstance(value, dict) else {}
    return settings


def strings(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def merged(theirs: Json, ours: Json) -> Json:
    """Tables are merged, and otherwise ours wins. The order of their keys is kept, since it can rank permissions."""
    result = dict(theirs)
    for key, value in ours.items():
        result[key] = merged(table(theirs, key), value) if isinstance(value, dict) else value
    return result


def strictest(modes: Iterable[object], ranking: tuple[str, ...]) -> str:
    """`ranking` is strictest first. Its last is the answer if none of the others is among the modes."""
    given = list(modes)
    return next((mode for mode in ranking if mode in given), ranking[-1])


def overruled(title: str, source: object, setting: str, next_step: str = "") -> StrataError:
    return StrataError(
        f"{source} sets {setting}, which Strata can't override, so {title} might send prompts elsewhere.\n"
        + (next_step or "Remove that setting, or ask whoever manages it.")
    )
