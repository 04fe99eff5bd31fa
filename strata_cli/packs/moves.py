"""Tells a file that has been moved from another that only shares its name."""

import os
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.packs.manifest import MANIFEST_NAME, Pack, PackFile
from strata_cli.packs.shards import model_stem
from strata_cli.packs.store import Store, name_from_title


def _weights(pack: Pack) -> list[PackFile]:
    return [file for file in pack.manifest.files if file.role == "model"]


def _has_moved_to(old: Pack, new: Pack) -> bool:
    def outline(pack: Pack) -> object:
        return pack.manifest.architecture, [(Path(file.path).name, file.size) for file in _weights(pack)]

    if outline(old) != outline(new):
        return False
    was, now = _weights(old)[0], _weights(new)[0]
    try:
        status = (new.folder / now.path).stat()
        if not new.manifest.describes(now, status):
            return False
        if was.sample_sha256:
            return [file.sample_sha256 for file in _weights(old)] == [file.sample_sha256 for file in _weights(new)]
        # With no sample on record, times must do: the file is older than the old pack, and got its place after it.
        packed_ns = (old.folder / MANIFEST_NAME).stat().st_mtime_ns
        placed_ns = max(status.st_ctime_ns, (new.folder / now.path).parent.stat().st_ctime_ns)
        is_later_pack = (new.folder / MANIFEST_NAME).stat().st_mtime_ns > packed_ns
        return is_later_pack and status.st_mtime_ns <= packed_ns <= placed_ns
    except OSError:
        return False


def successor_of(name: str, store: Store) -> str | None:
    """The pack that has this one's weights, if they are no longer where this one says."""
    try:
        pack = store.require(name)
    except StrataError:  # whoever opens it reports that
        return None
    path = _weights(pack)[0].path
    if not os.path.isabs(path) or os.path.exists(path):
        return None
    return next((other.name for other in store.readable() if _has_moved_to(pack, other)), None)


def name_left_vacant(file: Path | None, pack: Pack, store: Store) -> str | None:
    """The name that `file` would have given `pack`, if another pack holds it whose own file is nowhere to be found.

    That is what a model leaves behind when it is deleted, and a new build of it is put in another folder.
    """
    if not file:
        return None
    name = name_from_title(model_stem(file.name))
    holder = next((other for other in store.readable() if other.name == name), None)
    if not holder or holder.manifest.architecture != pack.manifest.architecture:
        return None
    path = Path(_weights(holder)[0].path)
    is_lost = path.is_absolute() and not os.path.exists(path) and not successor_of(name, store)
    return name if is_lost and path.name == file.name else None
