"""The file that setup.sh and START-HERE.bat run, with whatever Python they found. Any Python 3 can parse it."""

import os
import sys

OLDEST_PYTHON = (3, 11)

if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            "Error: Strata needs Python 3.11 or later, and " + sys.executable + " is " + sys.version.split()[0] + ".\n"
            "Install a newer one from python.org or with your package manager, then run this again."
        )
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

    from pathlib import Path

    from strata_cli.installer.runner import main

    sys.exit(main(Path(sys.path[0]), sys.argv[1:]))
