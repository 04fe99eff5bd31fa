"""Where Strata keeps things: all under STRATA_HOME if that is set, and else where the platform expects."""

import os
from pathlib import Path

import platformdirs


def _home() -> Path | None:
    value = os.environ.get("STRATA_HOME")
    return Path(value).expanduser().absolute() if value else None


def data_folder() -> Path:
    return _home() or platformdirs.user_data_path("strata", appauthor=False)


def config_file() -> Path:
    return (_home() or platformdirs.user_config_path("strata", appauthor=False)) / "config.toml"


def log_folder() -> Path:
    home = _home()
    return home / "logs" if home else platformdirs.user_log_path("strata", appauthor=False)
