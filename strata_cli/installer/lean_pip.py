"""Runs pip, keeping it from unpacking the parts of llama.cpp that no build reads.

The web UI has paths of 190 characters, and pip adds 70 to the temporary folder's. That passes Windows' limit of 260
however short the folder is. pip has no option for this, so the archive is made to list less.
"""

import re
import runpy
import tarfile

_UNUSED = re.compile(r"[^/]+/vendor/llama\.cpp/(ui|benches|docs|examples|models|tests)(/|$)")
_all_members = tarfile.TarFile.getmembers


def _used_members(self: tarfile.TarFile) -> list[tarfile.TarInfo]:
    return [member for member in _all_members(self) if not _UNUSED.match(member.name)]


if __name__ == "__main__":
    tarfile.TarFile.getmembers = _used_members  # type: ignore[method-assign]
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
