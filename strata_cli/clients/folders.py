"""Where servers' records, logs and clients' files go, if the user has something else under the folder's name."""

import os
from pathlib import Path

from strata_cli.base.ownership import first_usable, is_plain_folder


def writable_folder(path: Path) -> Path:
    """`logs`, or if that is a file or a link, `logs-2`, and so on. It may not exist yet."""
    return first_usable(path, lambda name: is_plain_folder(name) or not os.path.lexists(name), keep_suffix=False)
