"""Becomes `sitecustomize` of the Python under Wine, and keeps that Python from what Wine 8 lacks."""

import _winapi
import errno
import os

del _winapi.CopyFile2  # `shutil` does without


def _refuse_link(source, link, *_, **__):
    """As Windows does outside Developer Mode. Wine would report success, and make nothing."""
    raise OSError(errno.EINVAL, "A required privilege is not held by the client", os.fspath(source), 1314, link)


os.symlink = _refuse_link
