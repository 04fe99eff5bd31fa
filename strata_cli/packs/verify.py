"""Checks a pack against its manifest."""

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.download import file_sha256
from strata_cli.packs.manifest import Pack


def verify_pack(pack: Pack, reporter: Reporter) -> str:
    """Returns what was checked, or raises StrataError."""
    advice = f"Run `strata models remove {pack.name}` and pack the model again."
    for file in pack.manifest.files:
        path = pack.locate(file)
        if (size := path.stat().st_size) != file.size:
            raise StrataError(f"{path} has {size:,} bytes, and had {file.size:,} when it was packed.\n{advice}")
        if file.sha256:
            with reporter.task(f"Checking {path.name}", file.size, in_bytes=True) as update:
                if file_sha256(path, update) != file.sha256:
                    raise StrataError(f"{path} is damaged: its SHA-256 has changed.\n{advice}")
    pack.shards()
    hashed = all(file.sha256 for file in pack.manifest.files)
    return "ok (sizes, headers and SHA-256)" if hashed else "ok (sizes and headers; no SHA-256 is on record)"
