"""Checks a pack against its manifest."""

from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.digests import file_sha256, sample_digest
from strata_cli.packs.manifest import Pack, PackFile
from strata_cli.packs.shards import open_shards


def _check_file(pack: Pack, file: PackFile, reporter: Reporter) -> None:
    path = pack.locate(file)
    status = path.stat()
    advice = f"Run `strata models remove {pack.name}` and pack the model again."
    if status.st_size != file.size:
        raise StrataError(f"{path} has {status.st_size:,} bytes, and had {file.size:,} when it was packed.\n{advice}")
    if file.sha256:
        if file_sha256(path, reporter) != file.sha256:
            raise StrataError(f"{path} is damaged: its SHA-256 has changed.\n{advice}")
        return
    _, written_ns, _ = pack.manifest.stamps.get(file.path, (0, status.st_mtime_ns, 0))
    if written_ns != status.st_mtime_ns or (file.sample_sha256 and sample_digest(path) != file.sample_sha256):
        raise StrataError(
            f"{path} has changed since it was packed, and may be damaged.\n"
            f"Restore it, or if you changed it yourself, run `strata pack {pack.name}`."
        )


def verify_pack(pack: Pack, reporter: Reporter) -> str:
    """Returns the verdict, which is "ok" only if every byte was checked. Raises StrataError if something is wrong."""
    for file in pack.manifest.files:
        _check_file(pack, file, reporter)
    open_shards(pack.paths("model")[0])
    if unhashed := [Path(file.path).name for file in pack.manifest.files if not file.sha256]:
        return f"not verified (sizes and headers are right, but no SHA-256 is on record for {', '.join(unhashed)})"
    return "ok (sizes, headers and SHA-256)"
