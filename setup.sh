#!/bin/sh
# Installs Strata into .venv if it has to, then runs `strata ARGS`. `./setup.sh test` runs the tests.
set -eu
root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
start="$root/strata_cli/installer/start.py"

for python in "$root/.venv/bin/python" python3 python3.14 python3.13 python3.12 python3.11 python; do
    if "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        exec "$python" "$start" "$@"
    fi
done
if command -v python3 >/dev/null; then
    exec python3 "$start" "$@" # too old, which it explains
fi
echo "Error: Strata needs Python 3.11 or later. Install it with your package manager" >&2
echo "(such as: sudo apt-get install python3 python3-venv), then run this again." >&2
exit 1
