"""Lists on standard output: as columns for people, or as JSON for programs."""

import json
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from strata_cli.base.text import printable

JSON_FORMAT = 1


def print_json(**lists: Any) -> None:
    print(json.dumps({"format": JSON_FORMAT, **lists}, indent=2))


def print_columns(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """No cell is cut or folded. The last goes on a line of its own where the terminal has no room for it."""
    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (headings, *rows)]
    widths = [max(len(line[column]) for line in lines) + 2 for column in range(len(headings) - 1)]
    for *cells, last in lines:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        if last and sys.stdout.isatty() and len(start + last) > shutil.get_terminal_size().columns:
            print(f"{start.rstrip()}\n  {last}")
        else:
            print((start + last).rstrip())
