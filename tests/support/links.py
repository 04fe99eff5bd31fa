import sys

import pytest


def make_link(path, target):
    """Skips the test where this user may make no symbolic link."""
    try:
        path.symlink_to(target)
    except OSError:
        if sys.platform != "win32":
            raise
        pytest.skip("on Windows, links need a privilege")
