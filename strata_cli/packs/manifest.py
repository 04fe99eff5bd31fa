"""A pack: a folder whose pack.json says which files make up a model."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.files import read_text, write_atomically
from strata_cli.packs.generation_config import check_sampling
from strata_cli.packs.shards import ShardSet, open_shards

FORMAT = 1
MANIFEST_NAME = "pack.json"
PROFILE_NAME = "profile.json"

Role = Literal["model", "projector", "draft"]


class PackFile(BaseModel, frozen=True):
    role: Role
    path: str  # inside the pack if relative. An absolute path is someone else's file, which Strata only reads.
    size: int
    sha256: str | None = None
    sample_sha256: str | None = None  # of parts of someone else's file, to know it again if it moves


# A file's size, and the times in nanoseconds at which it was last written and last changed in any way.
Stamp = tuple[int, int, int]


def stamp_from(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    source: str  # an absolute path, or a Hub repository
    revision: str | None = None
    branch: str | None = None  # the branch, tag or commit that was asked for, unless it was the default
    quant: str | None = None
    architecture: str
    files: tuple[PackFile, ...]
    sampling: dict[str, int | float] = {}  # from the publisher's generation_config.json
    stamps: dict[str, Stamp] = {}  # of a local source's files when it was packed, by path

    def describes(self, file: PackFile, status: os.stat_result) -> bool:
        """Whether a file is as it was when it was packed, as far as can be told without reading it."""
        stamp = stamp_from(status)
        return status.st_size == file.size and self.stamps.get(file.path, stamp) == stamp

    def save(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST_NAME, self.model_dump_json(indent=2) + "\n")


@dataclass(frozen=True)
class Pack:
    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files)

    @property
    def sampling(self) -> Mapping[str, float]:
        """What the publisher recommends outside the GGUF, by the names of Sampling's fields."""
        return self.manifest.sampling

    def locate(self, file: PackFile) -> Path:
        path = self.folder / file.path
        if not path.exists():
            raise StrataError(
                f"The pack {self.name} needs {path}, which has been moved or deleted.\n"
                f"Put it back, or run `strata models remove {self.name}` and pack the model again."
            )
        return path

    def paths(self, role: Role) -> list[Path]:
        return [self.locate(file) for file in self.manifest.files if file.role == role]

    def shards(self) -> ShardSet:
        return open_shards(self.paths("model")[0])


def read_pack(folder: Path) -> Pack:
    path = folder / MANIFEST_NAME
    damaged = StrataError(f"{path} is damaged.\nRun `strata models remove {folder.name}` and pack the model again.")
    try:
        stored = json.loads(read_text(path, 2**20))
        if stored["format"] > FORMAT:
            raise StrataError(f"{path} has format {stored['format']}, from a newer Strata. Update Strata to use it.")
        manifest = Manifest.model_validate(stored)
        check_sampling(manifest.sampling)
    except (ValueError, KeyError, TypeError, RecursionError, ValidationError, RequestError):
        raise damaged from None
    if not any(file.role == "model" for file in manifest.files):
        raise damaged
    return Pack(folder, manifest)
