"""Where servers' records, logs and clients' files go, if the user has something else under the folder's name."""

import os
from itertools import count
from pathlib import Path

from strata_cli.base.ownership import is_plain_folder


def writable_folder(path: Path) -> Path:
    """`logs`, or if that is a file or a link, `logs-2`, and so on. It may not exist yet."""
    names = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(name for name in names if is_plain_folder(name) or not os.path.lexists(name))
